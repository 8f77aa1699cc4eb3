"""Reductions, running sums and the largest elements."""

from __future__ import annotations

import builtins
from typing import Any

from einloom._ir.builder import emit_one
from einloom._ir.extents import lower_bound, maximum, upper_bound
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import reductions, shapes
from einloom._ops.indexing import Gather
from einloom._storage import dtypes
from einloom._tensor.shaping import in_one_order, joined
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values import statistics
from einloom._tensor.values.alignment import fit
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.axes import axes_of, axis_of
from einloom._tensor.values.bare import Axes, Axis, Operand
from einloom._tensor.values.dynamic import as_extent, static_extent
from einloom._tensor.values.entries import window
from einloom._tensor.values.operands import promoted, shape_error, show, value_of


@explains_keywords
def sum(x: Operand, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.sum(x, axis, dtype, keepdims=keepdims))


@explains_keywords
def mean(x: Operand, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.mean(x, axis, dtype, keepdims=keepdims))


@explains_keywords
def prod(x: Operand, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.prod(x, axis, dtype, keepdims=keepdims))


@explains_keywords
def var(
    x: Operand,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Tensor:
    """The sum of squared deviations, over their number less `correction`, which NumPy calls `ddof`."""
    return Tensor(
        statistics.var(x, axis, dtype, ddof=statistics.degrees_lost("var", ddof, correction), keepdims=keepdims)
    )


@explains_keywords
def std(
    x: Operand,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`. Where that is 0, so is the gradient."""
    return Tensor(
        statistics.std(x, axis, dtype, ddof=statistics.degrees_lost("std", ddof, correction), keepdims=keepdims)
    )


@explains_keywords
def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.max(x, axis, keepdims=keepdims))


@explains_keywords
def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.min(x, axis, keepdims=keepdims))


@explains_keywords
def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.any(x, axis, keepdims=keepdims))


@explains_keywords
def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.all(x, axis, keepdims=keepdims))


@explains_keywords
def argmax(x: Operand, axis: Axis | None = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.argmax(x, axis, keepdims=keepdims))


@explains_keywords
def argmin(x: Operand, axis: Axis | None = None, *, keepdims: bool = False) -> Tensor:
    return Tensor(statistics.argmin(x, axis, keepdims=keepdims))


@explains_keywords
def count_nonzero(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    nonzero = ew.cast(value_of(x), dtypes.BOOL)
    return Tensor(statistics.sum(Tensor(nonzero), axes_of("count_nonzero", nonzero, axis), keepdims=keepdims))


@explains_keywords
def cumulative_sum(x: Operand, axis: Axis | None = None, dtype: Any = None, *, include_initial: bool = False) -> Tensor:
    """Unlike `cumsum`, it needs `axis` if `x` has several. With `include_initial` the result starts with 0."""
    return Tensor(statistics.cumulative_sum(x, axis, dtype, include_initial))


@explains_keywords
def cumulative_prod(
    x: Operand, axis: Axis | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Tensor:
    """It needs `axis` if `x` has several. With `include_initial` the result starts with 1."""
    return Tensor(statistics.cumulative_prod(x, axis, dtype, include_initial))


@explains_keywords
def cumsum(x: Operand, axis: Axis | None = None, dtype: Any = None) -> Tensor:
    return Tensor(statistics.cumsum(x, axis, dtype))


@explains_keywords
def diff(x: Operand, n: int = 1, axis: Axis = -1, prepend: Operand = None, append: Operand = None) -> Tensor:
    """Each element less the one before it, `n` times over. Of booleans, whether they differ."""
    value, times = value_of(x), static_extent(as_extent(n))
    along = axis_of("diff", value, axis)
    if times < 0:
        raise argument_error(f"diff: n must not be negative, but is {times}")
    if times and (prepend is not None or append is not None):
        value = _with_ends(value, along, prepend, append)
    difference = ew.not_equal if value.dtype == dtypes.BOOL else ew.subtract
    for _ in range(builtins.min(times, upper_bound(value.shape[along]))):
        later = window(slice(1, None), value.shape[along])
        value = difference(shapes.narrow(value, along, *later), shapes.narrow(value, along, 0, later[1]))
    return Tensor(value)


def _with_ends(x: Value, axis: int, prepend: Operand, append: Operand) -> Value:
    parts = promoted([part for part in (prepend, Tensor(x), append) if part is not None])
    one_step = shapes.with_extent(x.type, axis, 1)
    shaped = [Tensor(part if part.rank else fit("diff", part, one_step)) for part in parts]
    _, *ordered = in_one_order("diff", [Tensor(x), *shaped])
    return joined("diff", ordered, axis)


@explains_keywords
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
