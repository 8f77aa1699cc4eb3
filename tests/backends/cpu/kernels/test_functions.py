"""The vectorised functions hold the error bounds of docs/architecture.md, and agree on every special value."""

import math
import operator
from functools import cache

import numpy as np
import pytest

import einloom as el
from einloom import nn
from tests.support.compiled import DTYPES, assert_close, assert_same_bits

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-40, -1e-40, 65520, 3e9, -1e19, 3e38, np.inf, -np.inf, np.nan]

# Each function with its exact form, and its bound.
OF_ONE = {
    el.exp: (np.exp, 1.5),
    el.expm1: (np.expm1, 2.5),
    el.log: (np.log, 1.5),
    el.log1p: (np.log1p, 2),
    el.log2: (np.log2, 1),
    el.log10: (np.log10, 1),
    el.sin: (np.sin, 1),
    el.cos: (np.cos, 1),
    el.tan: (np.tan, 3),
    el.asin: (np.arcsin, 3),
    el.acos: (np.arccos, 3),
    el.atan: (np.arctan, 2),
    el.sinh: (np.sinh, 3),
    el.cosh: (np.cosh, 3),
    el.tanh: (np.tanh, {"float32": 2, "float64": 3}),
    el.asinh: (np.arcsinh, 3),
    el.acosh: (np.arccosh, 3),
    el.atanh: (np.arctanh, 3),
    el.erf: (lambda x: np.vectorize(math.erf)(x.astype(float)), {"float32": 2}),
    nn.sigmoid: (lambda x: 1 / (1 + np.exp(-x)), 3),
}
EXPONENTS = -64, -7, -1.5, -1, 2.5, 5
WIDER = {"float32": np.float64, "float64": np.longdouble}
has_wider = np.finfo(np.longdouble).nmant > np.finfo(np.float64).nmant
both_floats = pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float64", marks=pytest.mark.skipif(not has_wider, reason="needs long doubles"))]
)


def every_magnitude(dtype):
    words = (
        np.arange(0, 2**32, 16_411, np.uint32)
        if dtype == "float32"
        else np.arange(2**15, dtype=np.uint64) * 562_949_953_421_231
    )
    return words.view(dtype)[~np.isnan(words.view(dtype))]


def with_extremes(dtype):
    limits = np.finfo(dtype)
    return np.r_[SPECIAL, -3, 2**23 + 1, limits.max, limits.min, limits.smallest_subnormal].astype(dtype)


@cache
def arguments_and_exact_results(dtype):
    count, overflow = 50_001 if dtype == "float32" else 5_001, np.log(np.finfo(dtype).max)
    dense = np.r_[np.linspace(-5, 5, 4 * count), np.linspace(-1.19, 1.02, count) * overflow]
    near_zeros_of_waves = np.round(np.geomspace(1, 2**27, count // 5)) * (np.pi / 2)
    x = np.r_[every_magnitude(dtype), dense, near_zeros_of_waves, with_extremes(dtype)].astype(dtype)
    wide = x.astype(WIDER[dtype])
    with np.errstate(all="ignore"):
        powers = [np.power(wide, np.full_like(wide, exponent)) for exponent in EXPONENTS]
        return x, [exact(wide) for exact, _ in OF_ONE.values()], powers


@cache
def pairs_and_exact_results(dtype):
    rng, sizes, extremes = np.random.default_rng(0), every_magnitude(dtype)[::4], with_extremes(dtype)
    small, overflow = rng.uniform(-3, 3, (2, len(sizes))), np.log(np.finfo(dtype).max)
    with np.errstate(all="ignore"):
        bases = np.r_[abs(sizes), rng.uniform(0.5, 2, len(sizes))].astype(dtype)
        reaching_everywhere = rng.uniform(-1.19, 1.02, len(bases)) * overflow / np.log(bases)
        a = np.r_[sizes, small[0], small[0], bases, np.repeat(extremes, len(extremes))].astype(dtype)
        b = np.r_[rng.permutation(sizes), small[1], np.round(small[1] * 9), reaching_everywhere]
        b = np.r_[b, np.tile(extremes, len(extremes))].astype(dtype)
        inexact = [f(a.astype(WIDER[dtype]), b.astype(WIDER[dtype])) for f in (np.power, np.arctan2, np.hypot)]
        return a, b, inexact, [a % b, a // b, np.nextafter(a, b)]


def assert_within(bound, got, wanted, context):
    """`bound` is in units of the last place."""
    got = got.numpy()
    with np.errstate(all="ignore"):
        rounded = wanted.astype(got.dtype)
    ordinary = np.isfinite(rounded) & (wanted != 0)
    assert_same_bits(got[~ordinary], rounded[~ordinary], context)
    below_largest = np.nextafter(np.finfo(got.dtype).max, 0)  # whose own spacing is infinite
    unit = np.spacing(np.minimum(np.abs(rounded[ordinary]), below_largest))
    assert (np.abs(got[ordinary] - wanted[ordinary]) / unit).max() <= bound, context


@both_floats
def test_error_in_units_of_the_last_place(dtype):
    x, results, powers = arguments_and_exact_results(dtype)
    got, got_powers = el.jit(lambda x: ([f(x) for f in OF_ONE], [x**exponent for exponent in EXPONENTS]))(x)
    for (f, (_, bound)), *pair in zip(OF_ONE.items(), got, results):
        if bound := bound.get(dtype) if isinstance(bound, dict) else bound:
            assert_within(bound, *pair, f.__name__)
    for exponent, *pair in zip(EXPONENTS, got_powers, powers):
        assert_within(1 if dtype == "float32" else 2, *pair, f"** {exponent}")


@both_floats
def test_functions_of_two(dtype):
    a, b, inexact, exact = pairs_and_exact_results(dtype)
    got = el.jit(lambda a, b: [a**b, el.atan2(a, b), el.hypot(a, b), a % b, a // b, el.nextafter(a, b)])(a, b)
    for name, bound, *pair in zip(["pow", "atan2", "hypot"], [1, 2, 1.5], got, inexact):
        assert_within(bound, *pair, name)
    for name, *pair in zip(["remainder", "floor_divide", "nextafter"], got[3:], exact):
        assert_same_bits(*pair, name)


@pytest.mark.parametrize(("dtype", "most_digits"), [("float32", 10), ("float64", 22)])
def test_whole_powers_and_their_logarithms_are_exact(dtype, most_digits):
    digits = np.arange(most_digits + 1).astype(dtype)
    powers = [np.array([float(base**n) for n in range(most_digits + 1)], dtype) for base in (10, -3, 2)]
    compiled = el.jit(lambda n, tens, twos: [10**n, (-3) ** n, 2**n, el.log10(tens), el.log2(twos)])
    for pair in zip(compiled(digits, powers[0], powers[2]), [*powers, digits, digits]):
        assert_same_bits(*pair)


def test_a_result_depends_on_neither_its_neighbours_nor_its_place():
    """Of 39 elements, some are in full vectors, some in narrow ones and some alone."""
    compiled = el.jit(lambda x, y: el.stack([el.sin(x), x**y, x % y]))
    ordinary = np.full((2, 39), [[123456.7], [0.37]], np.float32)
    (usual,) = np.unique(compiled(*ordinary).numpy(), axis=1).T
    for odd in ([3e30, 1e-3], [-2, 3]):
        mixed = ordinary.copy()
        mixed[:, ::2] = np.float32(odd)[:, None]
        got = compiled(*mixed).numpy().T
        assert (got[1::2] == usual).all() and (got[::2] == got[0]).all()


@pytest.mark.parametrize("source", DTYPES)
def test_conversions(source):
    halfway = np.arange(0, 2**32, 2**15 * 7, np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        x = el.tensor(np.r_[SPECIAL, halfway, 2049 + 1e-9, 2.0**-25, 2.0**-25 * 1.001]).astype(source)

    def convert(x):
        return [x.astype(dtype) for dtype in (*DTYPES, "int8", "uint32", "uint64")]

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
