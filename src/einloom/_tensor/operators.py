"""The operators as functions, under the array API standard's names."""

from __future__ import annotations

from einloom._ops import elementwise as ew
from einloom._storage.dtypes import BOOL
from einloom._tensor.tensor import Tensor, apply, as_tensor, wrap
from einloom._tensor.values.arithmetic import power
from einloom._tensor.values.bare import Operand


def add(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.add, x1, x2)


def subtract(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.subtract, x1, x2)


def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.multiply, x1, x2)


def divide(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.divide, x1, x2)


def floor_divide(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.floor_divide, x1, x2)


def remainder(x1: Operand, x2: Operand, /) -> Tensor:
    """It has the sign of `x2`, as in Python."""
    return apply(ew.remainder, x1, x2)


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    return wrap(power(x1, x2))


def negative(x: Operand, /) -> Tensor:
    return apply(ew.negative, x)


def positive(x: Operand, /) -> Tensor:
    return as_tensor(x)


def equal(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.equal, x1, x2)


def not_equal(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.not_equal, x1, x2)


def less(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.less, x1, x2)


def less_equal(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.less_equal, x1, x2)


def greater(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.less, x2, x1)


def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.less_equal, x2, x1)


def bitwise_and(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.bitwise_and, x1, x2)


def bitwise_or(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.bitwise_or, x1, x2)


def bitwise_xor(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.bitwise_xor, x1, x2)


def bitwise_invert(x: Operand, /) -> Tensor:
    return apply(ew.invert, x)


def bitwise_left_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """A count that is negative, or not below the width of the dtype, gives 0."""
    return apply(ew.shift_left, x1, x2)


def bitwise_right_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """Keeps the sign. A count that is negative, or not below the width of the dtype, leaves only that."""
    return apply(ew.shift_right, x1, x2)


def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.bitwise_and, _truth(x1), _truth(x2))


def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.bitwise_or, _truth(x1), _truth(x2))


def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.bitwise_xor, _truth(x1), _truth(x2))


def logical_not(x: Operand, /) -> Tensor:
    return apply(ew.invert, _truth(x))


def _truth(x: Operand) -> Tensor:
    return as_tensor(x).astype(BOOL)
