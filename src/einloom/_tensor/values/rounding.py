"""Moving a float to a whole number, or to the float next to it."""

from __future__ import annotations

import math

from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.shapes import full
from einloom._storage.dtypes import float_limits


def ceil(x: Value) -> Value:
    return ew.negative(ew.floor(ew.negative(x)))


def trunc(x: Value) -> Value:
    return ew.copysign(ew.floor(ew.absolute(x)), x)


def nearest(x: Value) -> Value:
    """Halves go to the even neighbour."""
    size = ew.absolute(ew.stop_gradient(x))
    below = ew.floor(size)
    fraction, half = ew.subtract(size, below), ew.multiply(below, 0.5)
    is_odd = ew.not_equal(ew.floor(half), half)
    goes_up = ew.bitwise_or(ew.less(0.5, fraction), ew.bitwise_and(ew.equal(fraction, 0.5), is_odd))
    return ew.copysign(ew.select(goes_up, ew.add(below, 1), below), x)


def next_after(x: Value, goal: Value) -> Value:
    """A step of 5/8 of epsilon times `x` is always between half and one and a half of the gap, so rounding ends it."""
    limits, size = float_limits(x.dtype), ew.absolute(ew.stop_gradient(x))
    epsilon, one = float(limits.eps), full(1, x.type)
    direction = ew.select(ew.less(x, goal), one, -1)

    is_small = ew.less(size, 1)  # it is magnified, or its step might be subnormal
    magnifier, reducer = (ew.select(is_small, factor, one) for factor in (8 / epsilon, epsilon / 8))
    step = ew.copysign(ew.multiply(ew.multiply(size, magnifier), 0.625 * epsilon), direction)
    moved = ew.multiply(ew.add(ew.multiply(x, magnifier), step), reducer)
    evenly_moved = ew.add(x, ew.copysign(float(limits.smallest_subnormal), direction))
    moved = ew.select(ew.less(size, 2 * float(limits.smallest_normal)), evenly_moved, moved)

    moved = ew.select(ew.equal(size, math.inf), ew.copysign(float(limits.max), x), moved)
    moved = ew.select(ew.equal(moved, 0), ew.copysign(0, x), moved)
    arrived = ew.select(ew.equal(x, 0), ew.copysign(x, goal), x)
    return ew.select(ew.not_equal(goal, goal), math.nan, ew.select(ew.equal(x, goal), arrived, moved))
