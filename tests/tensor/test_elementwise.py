"""The elementwise functions of the array API standard."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from tests.support.compiled import FLOATS, Checked, assert_same_bits
from tests.support.integers import INTEGERS
from tests.support.numbers import eagerly
from tests.support.special_values import STANDARD, check_special_values

both_ways = pytest.mark.parametrize("transform", [eagerly, el.jit])


def test_none_is_missing():
    assert len(STANDARD) == 67
    assert [name for name in STANDARD if not hasattr(el, name)] == []


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_special_values(dtype):
    check_special_values(dtype, eagerly)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", *FLOATS])
def test_special_values_compiled(dtype):
    check_special_values(dtype, el.jit)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_has_the_right_neighbours(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        for goal in np.array([np.inf, -np.inf], dtype):
            assert_same_bits(el.nextafter(x, goal), np.nextafter(x, goal))


@both_ways
def test_a_half_power_is_no_root_at_the_edges(transform):
    roots, inverses = transform(lambda x: (x**0.5, x**-0.5))(el.tensor([-0.0, -np.inf, 4, -4]))
    assert_same_bits(roots, np.float32([0, np.inf, 2, np.nan]))
    assert_same_bits(inverses, np.float32([np.inf, 0, 0.5, np.nan]))


AT_ZERO = {  # the first three derivatives
    el.expm1: (1, 1, 1),
    el.tan: (1, 0, 2),
    el.asin: (1, 0, 1),
    el.acos: (-1, 0, -1),
    el.atan: (1, 0, -2),
    el.sinh: (1, 0, 1),
    el.cosh: (0, 1, 0),
    el.asinh: (1, 0, -1),
    el.atanh: (1, 0, 2),
    el.square: (0, 2, 0),
    lambda x: el.hypot(x, 2): (0, 0.5, 0),
    lambda x: el.atan2(1, x): (-1, 0, 2),
    lambda x: el.logaddexp(x, 0): (0.5, 0.25, 0),
    lambda x: el.round(x) + el.ceil(x) + el.trunc(x): (0, 0, 0),
    lambda x: el.nextafter(x, 1): (1, 0, 0),
}


@both_ways
def test_derivatives_at_zero(transform):
    def derivatives(x):
        return [[(first := el.grad(f))(x), el.grad(first)(x), el.grad(el.grad(first))(x)] for f in AT_ZERO]

    assert_allclose(el.tensor(transform(derivatives)(el.tensor(0.0))), list(AT_ZERO.values()), atol=1e-6)


@both_ways
def test_slopes_where_a_plain_formula_fails(transform):
    def slopes(zero, huge, far, lowest):
        of_two = [el.grad(f, (0, 1))(x, x) for f, x in [(el.hypot, zero), (el.atan2, zero), (el.hypot, huge)]]
        of_two += [el.grad(el.atan2, (0, 1))(huge, huge), el.grad(el.logaddexp, (0, 1))(lowest, lowest)]
        return [*of_two, (el.grad(el.asinh)(huge), el.grad(el.acosh)(huge)), (el.grad(el.expm1)(far), zero)]

    got = transform(slopes)(*map(el.tensor, [0.0, 1e30, -50.0, -np.inf]))
    wanted = [[0, 0], [0, 0], [0.5**0.5] * 2, [5e-31, -5e-31], [0.5, 0.5], [1e-30, 1e-30], [math.exp(-50), 0]]
    assert_allclose(el.tensor(got), wanted, rtol=1e-6)


def test_names_align_and_axes_may_be_dynamic():
    def f(x, y):
        return el.atan2(x, y), el.hypot(y, x), el.nextafter(x, y), el.round(x * 9), el.logical_xor(x > y, y)

    checked, rng = Checked(f, 1e-6, dynamic={"seq": 50}), np.random.default_rng(0)
    for length in (1, 37):
        x, y = rng.standard_normal((length, 3), np.float32), rng.standard_normal(length, np.float32)
        assert {result.names for result in checked(el.tensor(x, ("seq", "dim")), el.tensor(y, "seq"))} == {
            ("seq", "dim")
        }


def test_python_numbers_and_integers_are_taken_as_elsewhere():
    assert el.atan2(el.ones(2, "bfloat16"), 2).dtype == "bfloat16"
    assert el.asinh(el.arange(2)).dtype == "float32"
    assert_same_bits(el.log2(3.0) * np.ones((), np.float64), math.log2(3))
    assert el.nextafter(1.0, 2).item() == 1 + 2**-23
    assert el.signbit(-0.0).item() and el.isinf(math.inf).item() and el.round(2.5).item() == 2


def test_a_bound_that_limits_nothing_need_not_fit():
    assert_same_bits(el.clip(np.uint8([0, 255]), -5, 300), np.uint8([0, 255]))
    with pytest.raises(el.Error, match="300 does not fit in uint8"):
        el.clip(np.uint8([0]), min=300)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: el.imag(x), "imag needs complex numbers"),
        (lambda x: el.bitwise_left_shift(x, 1), "not defined for float32"),
        (lambda x: el.nextafter(x, el.ones(3)), "nextafter: the shapes"),
    ],
)
def test_errors_point_at_the_call(call, message):
    with pytest.raises(el.Error, match=rf"(?s){message}.*test_elementwise\.py"):
        call(el.ones(2))
