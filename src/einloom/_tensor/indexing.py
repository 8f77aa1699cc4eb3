"""Reading and writing at positions that are data."""

from __future__ import annotations

from dataclasses import replace

from einloom._ir.builder import emit_one
from einloom._ir.extents import Extent, lower_bound, upper_bound
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.indexing import Gather, Scatter, index_axes
from einloom._storage.dtypes import BOOL, INT64
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.alignment import align, fit, require_alike
from einloom._tensor.values.axes import axes_of, axis_of
from einloom._tensor.values.bare import Axis, Operand
from einloom._tensor.values.dynamic import as_extent
from einloom._tensor.values.operands import as_type, dtype_error, index_value, promoted, shape_error, show, value_of
from einloom._tensor.values.positions import checked_indices, describe_axis, gather, selected_positions
from einloom._tensor.values.statistics import along_or_flat


@explains_keywords
def take(x: Operand, indices: Operand, axis: Axis | None = None) -> Tensor:
    """The axes of `indices` replace `axis`. Names that they share with the other axes of `x` are matched up."""
    table, along = along_or_flat("take", value_of(x), axis)
    return Tensor(gather("take", table, index_value("take", indices), along))


@explains_keywords
def take_along_axis(x: Operand, indices: Operand, axis: Axis | None = -1) -> Tensor:
    table, along = along_or_flat("take_along_axis", value_of(x), axis)
    positions = index_value("take_along_axis", indices)
    require_alike("take_along_axis", [table, positions])
    if table.names is not None:
        return take(x, Tensor(positions), along)
    if positions.rank != table.rank:
        raise shape_error(f"take_along_axis: {show(table, 'x')} and {show(positions, 'indices')} differ in rank")
    common = align(
        "take_along_axis", [shapes.full(0, shapes.with_extent(v.type, along, 1)) for v in (table, positions)]
    )
    table, positions = [
        fit("take_along_axis", v, shapes.with_extent(common[0].type, along, v.shape[along]))
        for v in (table, checked_indices(table, along, positions))
    ]
    return Tensor(emit_one(Gather(along), table, positions))


def scatter_add(x: Operand, indices: Operand, updates: Operand, axis: Axis = 0) -> Tensor:
    """`x` with `updates` added where `take(x, indices, axis)` would read. Repeated indices add up."""
    table, added = promoted([x, updates])
    if table.dtype == BOOL:
        raise dtype_error(f"scatter_add cannot add to {table.type}; convert it to integers first")
    along = axis_of("scatter_add", table, axis)
    positions = selected_positions("scatter_add", table, index_value("scatter_add", indices), along)
    added, adding = fit("scatter_add", added, positions.type), Scatter(along, add=True)
    may_repeat = any(positions.shape[a] != 1 for a in index_axes(along, table.rank, positions.rank))
    if not may_repeat:
        return Tensor(emit_one(adding, table, positions, added))
    sums = emit_one(adding, ew.widen(table), positions, ew.widen(added))  # 16 bits would be rounded after each term
    return Tensor(ew.cast(sums, table.dtype))


def per_row(operation: str, x: Value, like: TensorType) -> Value:
    """Broadcast a scalar, or one value per batch row: along its named axes, or else along the first."""
    if x.names is not None or not x.rank:
        return fit(operation, x, like)
    if x.rank > 1 or x.shape[0] not in (1, *like.shape[:1]):
        raise shape_error(f"{operation}: {show(x)} must be a scalar or have one entry per row of {show(like)}")
    if x.shape != like.shape[:1]:
        return fit(operation, shapes.reshape(x, ()), like)
    return shapes.broadcast(x, like.shape, [0], like.names)


def _window(operation: str, x: Value, start: Operand, size: Extent, axis: int) -> Value:
    """The positions of `size` consecutive elements from `start`."""
    first, extent = index_value(operation, start), x.shape[axis]
    if lower_bound(size) < 0 or upper_bound(extent - size) < 0:
        raise shape_error(f"{operation}: {size} elements do not fit in {describe_axis(x, axis)}")
    on_axis = x.names[axis] in first.names if x.names and first.names else axis == 0
    if first.rank and on_axis:
        raise shape_error(f"{operation}: {show(first, 'start')} cannot vary along {describe_axis(x, axis)} itself")
    from_end = ew.bitwise_and(ew.less(first, 0), ew.less_equal(-extent, first))
    first = ew.select(from_end, ew.add(first, extent), first)
    subject = f"the start of {size} elements along {describe_axis(x, axis)}"
    first = emit_one(ew.CheckIndex(0, extent - size, 0, subject), first)
    like = replace(shapes.with_extent(x.type, axis, size), dtype=INT64)
    # Added before broadcasting over the other axes, so that kernels see which axes the positions ignore.
    varying = sorted({axis, *(axes_of(operation, x, first.names) if first.names else range(min(first.rank, 1)))})
    grid = TensorType(INT64, tuple(like.shape[a] for a in varying), x.names and tuple(x.names[a] for a in varying))
    positions = ew.add(shapes.iota(grid.shape, varying.index(axis), grid.names), per_row(operation, first, grid))
    return shapes.broadcast(positions, like.shape, varying, like.names)


def dynamic_slice(x: Operand, start: Operand, size: int, axis: Axis) -> Tensor:
    """`size` elements along `axis` from `start`, which is a scalar or one per batch row."""
    table = value_of(x)
    along = axis_of("dynamic_slice", table, axis)
    return Tensor(emit_one(Gather(along), table, _window("dynamic_slice", table, start, as_extent(size), along)))


def dynamic_update(x: Operand, update: Operand, start: Operand, axis: Axis) -> Tensor:
    """`x` with `update` written along `axis` from `start`. Under `jit` this is in place if `x` is donated."""
    table = value_of(x)
    along, written = axis_of("dynamic_update", table, axis), as_type(update, table.dtype)
    require_alike("dynamic_update", [table, written])
    if table.names is None and written.rank != table.rank:
        raise shape_error(f"dynamic_update: {show(written, 'update')} must have the rank of {show(table, 'x')}")
    size = written.shape[axis_of("dynamic_update", written, table.names[along] if table.names else along)]
    positions = _window("dynamic_update", table, start, size, along)
    written = fit("dynamic_update", written, positions.type)
    return Tensor(emit_one(Scatter(along, add=False), table, positions, written))
