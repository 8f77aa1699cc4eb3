"""Integer products and dequantising reads of every block format, against the reference interpreter."""

import numpy as np
import pytest

import einloom as el
from einloom._storage.block_table import FORMATS
from tests.support.compiled import assert_close, assert_same_bits, check, whole_numbers
from tests.support.quantised import CheckedProduct, in_blocks, lossless, product, random_blocks, random_rows

RNG = np.random.default_rng(0)
each_format = pytest.mark.parametrize("format_", FORMATS)


def layout(weight):
    return weight._value.stored().host_bytes().layout


@each_format
def test_any_number_of_rows_gives_the_same_bits_on_any_number_of_threads(format_, monkeypatch):
    weight, x = random_blocks(RNG, format_, 299, 2304), RNG.standard_normal((301, 2304), np.float32)
    original, f = weight.numpy(), CheckedProduct(301)
    whole = f(el.tensor(x, ("m", "k")), weight).numpy()
    f(lossless(RNG, 3, 2304), weight)
    monkeypatch.setenv("EINLOOM_THREADS", "3")
    compiled = el.jit(product, dynamic={"m": 301})
    for m in (1, 2, 3, 4, 5, 7, 24, 25, 101):
        assert_same_bits(compiled(el.tensor(x[-m:], ("m", "k")), weight), whole[-m:], f"{m} rows")
    assert layout(weight).width > 1
    assert_same_bits(weight, original)


@each_format
def test_the_transpose_a_gather_and_other_uses_read_the_same_panels(format_):
    weight = random_blocks(RNG, format_, 803, 512)
    y = np.zeros((40, 803), np.float32)
    y[:, RNG.choice(803, 30)] = whole_numbers(RNG, 40, 30)  # few, so that sums are exact

    def uses(y, ids, w):
        return el.contract(y, w, "n"), el.take(w, ids, "n"), w[70:300, 5:].max("k")

    check(uses, el.tensor(y, ("m", "n")), el.tensor([802, 0, 65, -2], "m"), weight)
    panels = weight._value.stored().host_bytes()
    assert panels.layout.width > 1
    CheckedProduct(3)(lossless(RNG, 3, 512), weight)
    assert weight._value.stored().host_bytes() is panels


@pytest.mark.parametrize("format_", ["q4_1", "mxfp4", "q3_k"])
def test_scales_of_every_size_are_read_exactly(format_):
    rows = RNG.integers(0, 256, (256, 2, FORMATS[format_].bytes), np.uint8)
    rows[:, 0, FORMATS[format_].scale] = np.arange(256)
    weight = in_blocks(rows, format_)
    assert_close(el.jit(lambda w: -w)(weight), -weight.numpy())


def test_two_formats_and_an_adapter_in_one_layer():
    def layer(x, gate, up, low, high):
        return el.maximum(product(x, gate), product(x, up) + el.contract(low, high, "rank"))

    gate, up = random_blocks(RNG, "q4_1", 333, 96), random_blocks(RNG, "q5_0", 333, 96, outputs_first=False)
    high = el.tensor(whole_numbers(RNG, 333, 4), ("n", "rank"))
    for m in (1, 29):
        check(layer, lossless(RNG, m, 96), gate, up, el.tensor(whole_numbers(RNG, m, 4), ("m", "rank")), high)


def test_windows_and_batches_of_a_weight_need_not_start_at_a_panel():
    def uses(x, w):
        stacked = w[3:603].split_axis("n", m=2, n=300)
        return product(x[{"k": slice(32, None)}], w[61:390, 32:]), product(x, w[602]), product(x, stacked)

    check(uses, lossless(RNG, 2, 96), random_blocks(RNG, "q4_0", 603, 96))


@pytest.mark.parametrize("format_", ["q4_0", "q4_k"])
def test_rows_lose_half_a_step_at_most_and_one_that_is_not_finite_spoils_only_itself(format_):
    weight, x = random_blocks(RNG, format_, 70, 256), RNG.standard_normal((40, 256), np.float32)
    x[1], x[2, 40], x[3, 5], x[4], x[5] = 0, np.nan, np.inf, x[4] * 1e30, x[5] * 1e-30
    got, sound = CheckedProduct(40)(el.tensor(x, ("m", "k")), weight).numpy(), np.isfinite(x).all(1)
    steps = np.abs(x[sound]).reshape(-1, 8, 32).max(2).repeat(32, 1) / 127
    assert (np.abs(got[sound] - x[sound] @ weight.numpy().T) <= 0.51 * steps @ np.abs(weight.numpy().T)).all()
    assert np.isnan(got[~sound]).all()


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("cpu", ["alderlake", "alderlake's shape", "skylake-avx512", "sandybridge"], indirect=True)
def test_the_other_integer_instructions(format_, cpu):
    f, rows = CheckedProduct(40), random_rows(RNG, format_, 70, 256)
    for m in (1, 40):
        f(lossless(RNG, m, 256), in_blocks(rows, format_))
