"""Norms."""

from __future__ import annotations

import math
from numbers import Real

from einloom._ir.builder import emit_one
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import reductions, shapes
from einloom._ops.norms import EuclideanNorm, as_unit
from einloom._storage.dtypes import BOOL, INT64
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.axes import axes_of
from einloom._tensor.values.bare import Axes, Operand
from einloom._tensor.values.operands import float_value
from einloom._tensor.values.statistics import with_kept_axes


@explains_keywords
def vector_norm(x: Operand, axis: Axes = None, ord: float = 2, *, keepdims: bool = False) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)`. With `ord` ±inf it is the largest or smallest magnitude, and with 0 a count.

    No power overflows or vanishes unless the norm does. The gradient at 0 is 0.
    """
    if not isinstance(ord, Real) or math.isnan(ord):
        raise argument_error(f"vector_norm: ord must be a Python number or ±math.inf, not {ord!r}")
    value = float_value(x)
    axes = axes_of("vector_norm", value, axis)
    norm = _norm(ew.widen(value), axes, float(ord))
    return Tensor(with_kept_axes(ew.cast(norm, value.dtype), value, axes, keepdims))


def _norm(x: Value, axes: tuple[int, ...], order: float) -> Value:
    if order == 0:
        return reductions.reduce_sum(ew.cast(ew.cast(x, BOOL), INT64), axes)
    if order == 2:
        return emit_one(EuclideanNorm(tuple(sorted(axes))), x)
    magnitudes = ew.absolute(x)
    if order == 1:
        return reductions.reduce_sum(magnitudes, axes)
    if 0 < order < 1:
        return ew.power(reductions.reduce_sum(ew.power(magnitudes, order), axes), 1 / order)
    dominant = reductions.reduce("max" if order > 0 else "min", magnitudes, axes)
    if math.isinf(order):
        return ew.select(ew.less(dominant, 0), 0, dominant)  # the maximum of nothing is -inf
    unit = as_unit(dominant)
    powers = ew.power(ew.divide(magnitudes, shapes.expand(unit, x.type, axes)), order)
    return ew.multiply(ew.power(reductions.reduce_sum(powers, axes), 1 / order), unit)
