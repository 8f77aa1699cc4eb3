"""Elementwise operations on operands of any kind: promoted, aligned, and kept exact if all are Python numbers."""

from __future__ import annotations

import math
from collections.abc import Callable

from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.shapes import full
from einloom._storage.dtypes import BOOL, FLOATS, INT32, INTEGERS
from einloom._tensor.values.alignment import align
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.bare import BareTensor, Operand
from einloom._tensor.values.operands import as_bare, as_type, common_dtype, comparable_dtype, weak

_ON_BOOLEANS = {ew.add: ew.bitwise_or, ew.multiply: ew.bitwise_and}
_LARGEST_UNROLLED_POWER = 4


def apply(primitive: ew.Elementwise, *operands: Operand) -> BareTensor:
    """Promote, align and apply."""
    tensors = [as_bare(x) for x in operands]
    dtype = common_dtype(tensors, floating=primitive.accepts == FLOATS)
    if dtype == BOOL:
        primitive = _ON_BOOLEANS.get(primitive, primitive)
        dtype = INT32 if primitive in (ew.floor_divide, ew.remainder, ew.power) else dtype
    elif primitive.result == BOOL and dtype in INTEGERS:
        dtype = comparable_dtype(tensors)
    result = primitive(*align(primitive.name, [as_type(t, dtype) for t in tensors]))
    return weak(result) if all(t._exact for t in tensors) else BareTensor(result)


def apply_to_floats(name: str, function: Callable[..., Value], *operands: Operand) -> BareTensor:
    """The same for a function that is written with the primitives."""
    tensors = [as_bare(x) for x in operands]
    dtype = common_dtype(tensors, floating=True)
    result = function(*align(name, [as_type(t, dtype) for t in tensors]))
    return weak(result) if all(t._exact for t in tensors) else BareTensor(result)


def power(base: Operand, exponent: Operand) -> BareTensor:
    x = as_bare(base)
    if type(exponent) not in (int, float) or x._exact is not None:
        return apply(ew.power, x, exponent)
    value = as_type(x, common_dtype([x, as_bare(exponent)]))
    if exponent < 0 and value.dtype not in FLOATS:
        raise argument_error(f"{value.type} cannot be raised to the power {exponent}; convert it to a float first")
    wide = ew.widen(value)
    if exponent in (0.5, -0.5):
        # Unlike a root, such a power takes -0.0 and -inf for positive.
        radicand = ew.select(ew.equal(wide, -math.inf), math.inf, ew.add(wide, 0))
        result = ew.sqrt(radicand) if exponent > 0 else ew.rsqrt(radicand)
    elif exponent in range(_LARGEST_UNROLLED_POWER + 1):
        result = wide if exponent else full(1, wide.type)
        for _ in range(int(exponent) - 1):
            result = ew.multiply(result, wide)
    else:
        result = ew.power(*align("power", [wide, as_type(exponent, wide.dtype)]))
    return BareTensor(ew.cast(result, value.dtype))
