"""The shapes of loop that have a path of their own."""

import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu.kernels import loops
from tests.support.compiled import Checked, check, whole_numbers
from tests.support.random_kernels import check_transposing


@pytest.mark.parametrize("seed", range(5))
def test_transposing(seed):
    check_transposing(np.random.default_rng(seed))


def test_rows_of_every_kind_of_length():
    rng = np.random.default_rng(0)
    arrays = [whole_numbers(rng, 5, length) for length in (3, 8, 16, 24, 36, 48, 1024 + 48, 1024 + 131)]
    check(lambda xs: [(x.sum(0), x.max(1), x - x.min(1, keepdims=True)) for x in xs], arrays)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8", "float64"])
def test_a_short_axis_is_interleaved_in_registers(dtype):
    rng = np.random.default_rng(0)
    arrays = [abs(whole_numbers(rng, 2, 83, channels)).astype(dtype) for channels in (2, 3, 10)]
    check(lambda xs: [(x.mT, x * x[0, 0], x.reshape(2, -1, 83).mT) for x in xs], arrays)


def test_a_reduction_stores_as_it_goes_only_what_it_has_finished_reading():
    def f(x):
        doubled = x * 2
        centred = doubled - doubled.max(1, keepdims=True)
        return centred, centred.sum(1)

    x = whole_numbers(np.random.default_rng(0), 3, 70)
    for got, wanted in zip(el.jit(f, donate_argnums=0)(el.tensor(x)), f(x)):
        np.testing.assert_array_equal(got, wanted)


def test_a_costly_sum_counts_each_element_once():
    def f(x):
        return ((x % 7) ** 2 % 5 + x // 2 + el.exp(0 * x)).sum("seq")

    compiled = Checked(f, dynamic={"seq": 70})
    for length in (1, 4, 9, 70):
        compiled(el.tensor(whole_numbers(np.random.default_rng(0), 3, length), ("batch", "seq")))
    check(f, el.tensor(whole_numbers(np.random.default_rng(0), 3, 70), ("batch", "seq")))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_reduction_fetches_ahead_up_to_the_end_of_its_memory(dtype, monkeypatch):
    verdicts, is_stream = [], loops.is_stream
    monkeypatch.setattr(loops, "is_stream", lambda *args: verdicts.append(is_stream(*args)) or verdicts[-1])
    x = whole_numbers(np.random.default_rng(0), 1031, 4099, dtype=dtype)
    check(lambda x: (x.sum(1), (x - x.max(1, keepdims=True)).sum(1), x.min()), x)
    assert any(verdicts)
