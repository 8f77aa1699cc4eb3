"""Indices that are data: checked, and broadcast to the shape of what they select."""

from __future__ import annotations

from einloom._ir.builder import emit_one
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.indexing import Gather
from einloom._storage.dtypes import INT64
from einloom._tensor.values.alignment import fit, require_alike
from einloom._tensor.values.operands import show


def describe_axis(x: Value, axis: int) -> str:
    return f'axis "{x.names[axis]}" of {show(x)}' if x.names else f"axis {axis} of {show(x)}"


def checked_indices(table: Value, axis: int, indices: Value) -> Value:
    extent = table.shape[axis]
    return emit_one(ew.CheckIndex(-extent, extent - 1, extent, f"an index into {describe_axis(table, axis)}"), indices)


def selected_positions(operation: str, table: Value, indices: Value, axis: int) -> Value:
    """Checked indices, broadcast to the shape of what they select."""
    indices = checked_indices(table, axis, indices)
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    if table.names is not None and indices.names is None and indices.rank == 1:
        indices = shapes.rename(indices, table.names[axis : axis + 1])
    if table.names is None and indices.names is not None and table.rank == 1:
        return indices
    require_alike(operation, [table, indices])
    if table.names is None:
        return shapes.broadcast(indices, before + indices.shape + after, range(axis, axis + indices.rank))
    left, right = table.names[:axis], table.names[axis + 1 :]
    own = {name: e for name, e in zip(indices.names or (), indices.shape) if name not in left + right}
    return fit(operation, indices, TensorType(INT64, (*before, *own.values(), *after), (*left, *own, *right) or None))


def gather(operation: str, table: Value, indices: Value, axis: int) -> Value:
    return emit_one(Gather(axis), table, selected_positions(operation, table, indices, axis))
