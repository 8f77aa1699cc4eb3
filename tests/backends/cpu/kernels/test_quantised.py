"""Integer products and dequantising reads against the reference, which reads each weight back as floats."""

import numpy as np
import pytest

import einloom as el
from tests.support.compiled import Checked, assert_close, assert_same_bits, check, whole_numbers
from tests.support.quantised import lossless, random_blocks

RNG = np.random.default_rng(0)
each_format = pytest.mark.parametrize("format_", ["q8_0", "q4_0"])


def product(x, w):
    return el.contract(x, w, "k")


def layout(weight):
    return weight._value.stored().host_bytes().layout


@each_format
def test_any_number_of_rows_with_two_weights_and_an_adapter(format_):
    def layer(x, gate, up, low, high):
        return el.maximum(product(x, gate), product(x, up) + el.contract(low, high, "rank"))

    gate, up = (random_blocks(RNG, format_, 333, 96) for _ in range(2))
    high, original = el.tensor(whole_numbers(RNG, 333, 4), ("n", "rank")), gate.numpy()
    f = Checked(layer, dynamic={"m": 300})
    for m in (1, 2, 5, 25, 101, 300):
        f(lossless(RNG, m, 96), gate, up, el.tensor(whole_numbers(RNG, m, 4), ("m", "rank")), high)
    assert layout(gate).format == format_ and layout(gate).width > 1
    assert_close(gate, original)


@each_format
def test_streamed_and_deep_with_the_weight_stored_either_way(format_):
    f = Checked(product, dynamic={"m": 30})
    for weight in (random_blocks(RNG, format_, 150, 3200), random_blocks(RNG, format_, 7, 3200, outputs_first=False)):
        for m in (1, 2, 3, 4, 13, 24, 30):
            f(lossless(RNG, m, 3200), weight)


@each_format
def test_the_transpose_a_gather_and_slices_read_the_same_panels(format_):
    weight, x = random_blocks(RNG, format_, 803, 96), lossless(RNG, 3, 96)
    check(lambda y, w: el.contract(y, w, "n"), el.tensor(whole_numbers(RNG, 40, 803), ("m", "n")), weight)
    block = weight._value.stored().host_bytes()
    check(lambda ids, w: el.take(w, ids, "n"), el.tensor([802, 0, 65, -2], "m"), weight)
    check(lambda x, w: product(x[{"k": slice(32, None)}], w[64:190, 32:]), x, weight)
    check(lambda x, w: (product(x[{"k": slice(5, None)}], w[3:, 5:]), w.sum("k")), x, weight)
    assert block.layout.width > 1 and weight._value.stored().host_bytes() is block


def test_activations_lose_half_a_step_at_most_whatever_the_other_rows():
    weight, x = random_blocks(RNG, "q4_0", 70, 64), RNG.standard_normal((40, 64), np.float32)
    x[1], x[2, 40], x[3, 5], x[4] = 0, np.nan, np.inf, x[4] * 1e30
    f = el.jit(product, dynamic={"m": 40})
    got, sound = f(el.tensor(x, ("m", "k")), weight).numpy(), np.isfinite(x).all(1)
    steps = np.abs(x[sound]).reshape(-1, 2, 32).max(2).repeat(32, 1) / 127
    assert (np.abs(got[sound] - x[sound] @ weight.numpy().T) <= 0.51 * steps @ np.abs(weight.numpy().T)).all()
    assert not np.isfinite(got[~sound]).any()
    for m in (1, 9):
        assert_same_bits(f(el.tensor(x[:m], ("m", "k")), weight), got[:m])


@each_format
@pytest.mark.parametrize("cpu", ["alderlake", "skylake-avx512"], indirect=True)
def test_the_other_integer_instructions(format_, cpu):
    for m in (1, 40):
        check(product, lossless(RNG, m, 64), random_blocks(RNG, format_, 70, 64))
