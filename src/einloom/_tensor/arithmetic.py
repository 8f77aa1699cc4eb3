"""Elementwise functions."""

from __future__ import annotations

import math
from collections.abc import Callable

from einloom._ir.value import Value
from einloom._ops import composed
from einloom._ops import elementwise as ew
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, FLOAT32, FLOATS, INTEGERS
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor, apply, as_tensor, wrap
from einloom._tensor.values import rounding
from einloom._tensor.values.alignment import align
from einloom._tensor.values.arithmetic import apply_to_floats
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import as_bare, as_type, common_dtype, dtype_error, float_value, value_of, weak


def exp(x: Operand) -> Tensor:
    return apply(ew.exp, x)


def expm1(x: Operand, /) -> Tensor:
    return apply(ew.expm1, x)


def log(x: Operand) -> Tensor:
    return apply(ew.log, x)


def log1p(x: Operand) -> Tensor:
    return apply(ew.log1p, x)


def log2(x: Operand, /) -> Tensor:
    return apply(ew.log2, x)


def log10(x: Operand, /) -> Tensor:
    return apply(ew.log10, x)


def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow on the way."""
    return apply(composed.logaddexp, x1, x2)


def square(x: Operand, /) -> Tensor:
    tensor = as_tensor(x)
    return apply(ew.multiply, tensor, tensor)


def reciprocal(x: Operand, /) -> Tensor:
    return apply(ew.divide, 1, x)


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


def tan(x: Operand, /) -> Tensor:
    return apply(composed.tan, x)


def asin(x: Operand, /) -> Tensor:
    return apply(composed.asin, x)


def acos(x: Operand, /) -> Tensor:
    return apply(composed.acos, x)


def atan(x: Operand, /) -> Tensor:
    return apply(composed.atan, x)


def atan2(x1: Operand, x2: Operand, /) -> Tensor:
    """The angle of the point whose height is `x1`, from -pi to pi. At the origin its gradient is 0."""
    return apply(composed.atan2, x1, x2)


def hypot(x1: Operand, x2: Operand, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow on the way. At the origin its gradient is 0."""
    return apply(composed.hypot, x1, x2)


def sinh(x: Operand, /) -> Tensor:
    return apply(composed.sinh, x)


def cosh(x: Operand, /) -> Tensor:
    return apply(composed.cosh, x)


def asinh(x: Operand, /) -> Tensor:
    return apply(composed.asinh, x)


def acosh(x: Operand, /) -> Tensor:
    return apply(composed.acosh, x)


def atanh(x: Operand, /) -> Tensor:
    return apply(composed.atanh, x)


def abs(x: Operand) -> Tensor:
    return as_tensor(x).__abs__()


def sign(x: Operand) -> Tensor:
    return apply(ew.sign, x)


def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    return apply(ew.copysign, x1, x2)


def signbit(x: Operand, /) -> Tensor:
    """Also true of -0.0."""
    return wrap(apply_to_floats("signbit", lambda value: ew.less(ew.copysign(1, value), 0), x))


def floor(x: Operand) -> Tensor:
    tensor = as_tensor(x)
    return apply(ew.floor, tensor) if tensor.dtype in FLOATS else tensor


def ceil(x: Operand, /) -> Tensor:
    return _whole("ceil", rounding.ceil, x)


def trunc(x: Operand, /) -> Tensor:
    return _whole("trunc", rounding.trunc, x)


@explains_keywords
def round(x: Operand, /) -> Tensor:
    """Halves go to the even neighbour."""
    return _whole("round", rounding.nearest, x)


def _whole(name: str, function: Callable[[Value], Value], x: Operand) -> Tensor:
    tensor = as_tensor(x)
    return wrap(apply_to_floats(name, function, tensor)) if tensor.dtype in FLOATS else tensor


def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The float next to `x1`, on the side of `x2`."""
    tensors = [as_tensor(x1), as_tensor(x2)]
    if all(t._exact for t in tensors):  # a step in float64 would be lost in the float32 result
        tensors = [t.astype(FLOAT32) for t in tensors]
    return wrap(apply_to_floats("nextafter", rounding.next_after, *tensors))


def isfinite(x: Operand) -> Tensor:
    return Tensor(ew.less(ew.absolute(float_value(x)), math.inf))


def isinf(x: Operand, /) -> Tensor:
    return Tensor(ew.equal(ew.absolute(float_value(x)), math.inf))


def isnan(x: Operand, /) -> Tensor:
    value = value_of(x)
    return Tensor(ew.not_equal(value, value))


def real(x: Operand, /) -> Tensor:
    """`x` itself, since no dtype is complex."""
    return as_tensor(x)


def conj(x: Operand, /) -> Tensor:
    """`x` itself, since no dtype is complex."""
    return as_tensor(x)


def imag(x: Operand, /) -> Tensor:
    """Always an error: the array API standard defines it only for complex numbers."""
    raise dtype_error(f"imag needs complex numbers, which einloom lacks; for {value_of(x).type} use el.zeros_like")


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
        if type(limit) is int and result.dtype in INTEGERS and result._exact is None:
            held = dtypes.integer_range(result.dtype)
            limits_nothing = limit < held.start if bounded is maximum else limit >= held.stop
            if limits_nothing:
                continue  # so it need not fit
        result = result if limit is None else bounded(result, limit)
    return result


def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    """`x` where `condition` holds, else `y`. The other branch gets no gradient, even where its slope is infinite."""
    branches = [as_bare(x), as_bare(y)]
    dtype = common_dtype(branches)
    a, b, chosen = align("where", [*[as_type(t, dtype) for t in branches], ew.cast(value_of(condition), BOOL)])
    result = ew.select(chosen, a, b)
    return wrap(weak(result)) if all(t._exact for t in branches) else Tensor(result)
