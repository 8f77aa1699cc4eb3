"""Elementwise functions that every back end computes from the primitives.

Each formula is arranged for accuracy and for the special values, in branches that would differentiate badly. So each
function stays whole until it is compiled, with slopes of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einloom._ir.primitive import Composite
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.elementwise import absolute, add, copysign, divide, equal, less, multiply, select, sqrt, subtract
from einloom._ops.shapes import full
from einloom._storage.dtypes import FLOATS, float_limits

_SQUARE_HIDES_ONE = 2.0**28  # from here on, x² ± 1 is x² even in float64


class Composed(ew.Elementwise, Composite):
    def __init__(
        self, name: str, function: Callable[..., Any], formula: Callable[..., Value], *slopes: ew.Slope
    ) -> None:
        super().__init__(name, function, FLOATS, slopes)
        self._formula = formula

    def decompose(self, *operands: Value, **_: Any) -> Sequence[Value]:
        return [ew.cast(self._formula(*map(ew.widen, operands)), operands[0].dtype)]


def _one_minus_square(x: Value) -> Value:
    return multiply(subtract(1, x), add(1, x))


def _exp_overflows(size: Value) -> Value:
    """Or nearly. Half of the exponential may still be finite, and is then the product of two roots."""
    return less(math.log(float_limits(size.dtype).max) - 1, size)


def _sinh(x: Value) -> Value:
    size = absolute(x)
    huge = _exp_overflows(size)
    excess = ew.expm1(select(huge, multiply(size, 0.5), size))
    usual = multiply(add(excess, divide(excess, add(excess, 1))), 0.5)
    return copysign(select(huge, multiply(multiply(excess, 0.5), excess), usual), x)


def _cosh(x: Value) -> Value:
    size = absolute(x)
    huge = _exp_overflows(size)
    growth = ew.exp(select(huge, multiply(size, 0.5), size))
    half = multiply(growth, 0.5)
    return select(huge, multiply(half, growth), add(half, divide(0.5, growth)))


def _log_of_sum(size: Value, excess: Value) -> Value:
    """log(1 + excess), which tends to log(2 * size). `excess` may have overflowed by then."""
    huge = less(_SQUARE_HIDES_ONE, size)
    logarithm = ew.log1p(select(huge, subtract(size, 1), excess))
    return select(huge, add(logarithm, math.log(2)), logarithm)


def _asinh(x: Value) -> Value:
    size, square = absolute(x), multiply(x, x)
    return copysign(_log_of_sum(size, add(size, divide(square, add(sqrt(add(square, 1)), 1)))), x)


def _acosh(x: Value) -> Value:
    above = subtract(x, 1)
    return select(less(x, 1), math.nan, _log_of_sum(x, add(above, sqrt(multiply(above, add(x, 1))))))


def _atanh(x: Value) -> Value:
    size = absolute(x)
    return copysign(multiply(ew.log1p(divide(add(size, size), subtract(1, size))), 0.5), x)


def _hypot(a: Value, b: Value) -> Value:
    """Scaled by a power of two where the squares would overflow or lose bits."""
    largest_exponent = float_limits(a.dtype).maxexp
    edge, shift = 2.0 ** (largest_exponent * 3 // 8), 2.0 ** (largest_exponent * 3 // 4)
    size = ew.maximum(absolute(a), absolute(b))
    is_large, is_small, one = less(edge, size), less(size, 1 / edge), full(1, a.type)
    factor = select(is_large, 1 / shift, select(is_small, shift, one))
    inverse = select(is_large, shift, select(is_small, 1 / shift, one))
    x, y = multiply(a, factor), multiply(b, factor)
    either_infinite = ew.bitwise_or(equal(absolute(a), math.inf), equal(absolute(b), math.inf))
    return select(either_infinite, math.inf, multiply(sqrt(add(multiply(x, x), multiply(y, y))), inverse))


def _lead(a: Value, b: Value) -> Value:
    """a - b, but 0 between equal infinities."""
    return select(ew.bitwise_and(equal(a, b), equal(absolute(a), math.inf)), 0, subtract(a, b))


def _logaddexp(a: Value, b: Value) -> Value:
    return add(ew.maximum(a, b), ew.log1p(ew.exp(ew.negative(absolute(_lead(a, b))))))


def _share_of_length(length: Value, side: Value) -> Value:
    """At the origin it is 0, as the slope of `abs` is."""
    return divide(side, select(equal(length, 0), 1, length))


def _over_squared_length(side: Value, other: Value) -> Value:
    length = hypot(side, other)
    return _share_of_length(length, _share_of_length(length, side))


# A primitive of the back ends. It is here because its slopes need `hypot`.
atan2: ew.Elementwise = ew.Elementwise(
    "atan2",
    np.arctan2,
    FLOATS,
    (lambda _, y, x: _over_squared_length(x, y), lambda _, y, x: ew.negative(_over_squared_length(y, x))),
)

tan = Composed("tan", np.tan, lambda x: divide(ew.sin(x), ew.cos(x)), lambda y, _: add(multiply(y, y), 1))
atan = Composed("atan", np.arctan, lambda x: atan2(x, 1), lambda _, x: divide(1, add(multiply(x, x), 1)))
asin = Composed(
    "asin", np.arcsin, lambda x: atan2(x, sqrt(_one_minus_square(x))), lambda _, x: ew.rsqrt(_one_minus_square(x))
)
acos = Composed(
    "acos",
    np.arccos,
    lambda x: atan2(sqrt(_one_minus_square(x)), x),
    lambda _, x: ew.negative(ew.rsqrt(_one_minus_square(x))),
)
sinh: Composed = Composed("sinh", np.sinh, _sinh, lambda _, x: cosh(x))
cosh: Composed = Composed("cosh", np.cosh, _cosh, lambda _, x: sinh(x))
asinh = Composed("asinh", np.arcsinh, _asinh, lambda _, x: divide(1, hypot(x, 1)))
acosh = Composed("acosh", np.arccosh, _acosh, lambda _, x: multiply(ew.rsqrt(subtract(x, 1)), ew.rsqrt(add(x, 1))))
atanh = Composed("atanh", np.arctanh, _atanh, lambda _, x: divide(1, _one_minus_square(x)))
hypot: Composed = Composed(
    "hypot", np.hypot, _hypot, lambda y, a, b: _share_of_length(y, a), lambda y, a, b: _share_of_length(y, b)
)
logaddexp = Composed(
    "logaddexp",
    np.logaddexp,
    _logaddexp,
    lambda _, a, b: ew.sigmoid(_lead(a, b)),
    lambda _, a, b: ew.sigmoid(_lead(b, a)),
)
