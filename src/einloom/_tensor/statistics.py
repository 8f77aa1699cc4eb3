"""Reductions, running sums and the largest elements."""

from __future__ import annotations

from typing import Any

from einloom._ir.builder import emit_one
from einloom._ir.extents import lower_bound, maximum, upper_bound
from einloom._ops import elementwise as ew
from einloom._ops import reductions, shapes
from einloom._ops.indexing import Gather
from einloom._storage import dtypes
from einloom._tensor.tensor import Tensor
from einloom._tensor.values import statistics
from einloom._tensor.values.bare import Axes, Axis, Operand
from einloom._tensor.values.dynamic import as_extent
from einloom._tensor.values.operands import axis_of, shape_error, show, value_of


def sum(x: Operand, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.sum(x, axis, dtype, keepdims=keepdims))


def mean(x: Operand, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.mean(x, axis, dtype, keepdims=keepdims))


def var(x: Operand, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.var(x, axis, dtype, ddof=ddof, keepdims=keepdims))


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.max(x, axis, keepdims=keepdims))


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.min(x, axis, keepdims=keepdims))


def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.any(x, axis, keepdims=keepdims))


def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.all(x, axis, keepdims=keepdims))


def argmax(x: Operand, axis: Axis | None = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.argmax(x, axis, keepdims=keepdims))


def cumsum(x: Operand, axis: Axis | None = None, dtype: Any = None) -> Tensor:
    return Tensor(statistics.cumsum(x, axis, dtype))


def top_k(x: Operand, k: int, axis: Axis = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest values along an axis, largest first, and their indices. Ties go to the lower index."""
    value, count = value_of(x), as_extent(k)
    along, last = axis_of("top_k", value, axis), value.rank - 1
    extent = value.shape[along]
    if lower_bound(count) < 0 or upper_bound(extent - count) < 0:
        raise shape_error(f"top_k: k={k} must be between 0 and the extent of axis {axis!r} of {show(value, 'x')}")
    rows = shapes.move_axis(value, along, last)
    # A dynamic axis may turn out shorter than k. Padding keeps that in bounds, and the check then reports it.
    shortfall = maximum(count - extent, 0)
    if shortfall != 0:
        filler = shapes.full(dtypes.extreme(rows.dtype, highest=False), shapes.with_extent(rows.type, last, shortfall))
        rows = shapes.concat([rows, filler], last)
    indices = emit_one(reductions.TopIndices(count), rows)
    if shortfall != 0:
        indices = emit_one(ew.CheckIndex(0, extent - 1, 0, f"top_k with k={k} on {show(value)}"), indices)
    values = emit_one(Gather(last), rows, indices)
    return Tensor(shapes.move_axis(values, last, along)), Tensor(shapes.move_axis(indices, last, along))
