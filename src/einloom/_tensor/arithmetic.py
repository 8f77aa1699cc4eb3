"""Elementwise functions."""

from __future__ import annotations

import numpy as np

from einloom._ops import elementwise as ew
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, FLOATS
from einloom._tensor.tensor import Tensor, apply, as_tensor, wrap
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import align, as_type, common_dtype, value_of, weak


def exp(x: Operand) -> Tensor:
    return apply(ew.exp, x)


def log(x: Operand) -> Tensor:
    return apply(ew.log, x)


def log1p(x: Operand) -> Tensor:
    return apply(ew.log1p, x)


def sqrt(x: Operand) -> Tensor:
    return apply(ew.sqrt, x)


def rsqrt(x: Operand) -> Tensor:
    """`1 / sqrt(x)`."""
    return apply(ew.rsqrt, x)


def tanh(x: Operand) -> Tensor:
    return apply(ew.tanh, x)


def erf(x: Operand) -> Tensor:
    return apply(ew.erf, x)


def sin(x: Operand) -> Tensor:
    return apply(ew.sin, x)


def cos(x: Operand) -> Tensor:
    return apply(ew.cos, x)


def abs(x: Operand) -> Tensor:
    return as_tensor(x).__abs__()


def sign(x: Operand) -> Tensor:
    return apply(ew.sign, x)


def floor(x: Operand) -> Tensor:
    tensor = as_tensor(x)
    return apply(ew.floor, tensor) if tensor.dtype in FLOATS else tensor


def isfinite(x: Operand) -> Tensor:
    value = value_of(x)
    return Tensor(ew.less(ew.absolute(ew.cast(value, dtypes.floating(value.dtype))), np.inf))


def bitwise_left_shift(x1: Operand, x2: Operand) -> Tensor:
    """A count that is negative, or not below the width of the dtype, gives 0."""
    return apply(ew.shift_left, x1, x2)


def bitwise_right_shift(x1: Operand, x2: Operand) -> Tensor:
    """Keeps the sign. A count that is negative, or not below the width of the dtype, leaves only that."""
    return apply(ew.shift_right, x1, x2)


def stop_gradient(x: Operand) -> Tensor:
    """`x`, as a constant for every derivative."""
    return apply(ew.stop_gradient, x)


def maximum(x1: Operand, x2: Operand) -> Tensor:
    return apply(ew.maximum, x1, x2)


def minimum(x1: Operand, x2: Operand) -> Tensor:
    return apply(ew.minimum, x1, x2)


def clip(
    x: Operand, a_min: Operand = None, a_max: Operand = None, *, min: Operand = None, max: Operand = None
) -> Tensor:
    result = as_tensor(x)
    for limit, bounded in ((a_min, maximum), (min, maximum), (a_max, minimum), (max, minimum)):
        result = result if limit is None else bounded(result, limit)
    return result


def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    """`x` where `condition` holds, else `y`. The other branch gets no gradient, even where its slope is infinite."""
    branches = [as_tensor(x), as_tensor(y)]
    dtype = common_dtype(branches)
    a, b, chosen = align("where", [*[as_type(t, dtype) for t in branches], ew.cast(value_of(condition), BOOL)])
    result = ew.select(chosen, a, b)
    return wrap(weak(result)) if all(t._exact for t in branches) else Tensor(result)
