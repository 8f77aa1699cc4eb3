"""The vectorised functions hold the error bounds of docs/architecture.md, and agree on every special value."""

import math
import operator

import numpy as np
import pytest

import einloom as el
from einloom import nn
from tests.support.compiled import DTYPES, assert_close, assert_same_bits

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-40, -1e-40, 65520, 3e9, -1e19, 3e38, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    ("ours", "exact", "bound"),
    [
        (el.exp, np.exp, 1.5),
        (el.log, np.log, 1.5),
        (el.log1p, np.log1p, 2),
        (el.tanh, np.tanh, 2),
        (el.erf, np.vectorize(math.erf), 2),
        (nn.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 3),
    ],
    ids=["exp", "log", "log1p", "tanh", "erf", "sigmoid"],
)
def test_error_in_units_of_the_last_place(ours, exact, bound):
    every_magnitude = np.arange(0, 2**32, 16_411, np.uint32).view(np.float32)
    dense = np.r_[np.linspace(-5, 5, 200_001), np.linspace(-105, 90, 50_001), SPECIAL].astype(np.float32)
    x = np.r_[every_magnitude[~np.isnan(every_magnitude)], dense]
    with np.errstate(all="ignore"):
        got, wanted = el.jit(ours)(x).numpy(), exact(x.astype(float))
        rounded = wanted.astype(np.float32)
    ordinary = np.isfinite(rounded) & (wanted != 0)
    assert_same_bits(got[~ordinary], rounded[~ordinary])
    assert (np.abs(got[ordinary] - wanted[ordinary]) / np.spacing(np.abs(rounded[ordinary]))).max() <= bound


@pytest.mark.parametrize("source", DTYPES)
def test_conversions(source):
    halfway = np.arange(0, 2**32, 2**15 * 7, np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        x = el.tensor(np.r_[SPECIAL, halfway, 2049 + 1e-9, 2.0**-25, 2.0**-25 * 1.001]).astype(source)

    def convert(x):
        return [x.astype(dtype) for dtype in DTYPES]

    for got, wanted in zip(el.jit(convert)(x), convert(x)):
        assert_same_bits(got, wanted, f"to {wanted.dtype}")


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_arithmetic_on_special_values(dtype):
    def f(a, b):
        exact = [operator.add, operator.mul, operator.floordiv, operator.mod, operator.lt, operator.ne]
        return [*[g(a, b) for g in exact], -a, abs(a), el.sign(a), el.floor(a)], [
            el.maximum(a, b),
            a.min(0, keepdims=True),
        ]

    values = el.tensor(SPECIAL).astype(dtype)
    (exact, extremes), wanted = el.jit(f)(values[:, None], values), f(values[:, None], values)
    for number, pair in enumerate(zip(exact, wanted[0])):
        assert_same_bits(*pair, f"result {number}")
    for pair in zip(extremes, wanted[1]):  # NumPy leaves the sign of max(0.0, -0.0) to the processor
        assert_close(*pair)
