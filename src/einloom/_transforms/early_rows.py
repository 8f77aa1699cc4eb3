"""Taking a few rows of a traced result before it is computed, as far back as rows do not depend on each other.

    take(norm(x + mlp(x)), rows)   becomes   norm(r + mlp(r)), where r = take(x, rows)

A classifier reads one token of each text, so its last layer needs keys and values for all tokens, and the rest for few.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from einloom._ir.builder import context, emit_one, origin
from einloom._ir.graph import Operation
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.attention import Attention
from einloom._ops.contraction import Contract
from einloom._ops.layers import Normalize, Rope
from einloom._tensor.indexing import take
from einloom._tensor.tensor import Tensor

# For each operand, the axis that has the rows, or None if all of it is needed.
_RowAxes = Sequence[int | None]
# Their labels say all, since they treat a row alike wherever it is.
_BY_LABELS = (ew.Pointwise, Contract, Attention, shapes.Broadcast, shapes.Reshape, shapes.Permute, shapes.Slice)


def take_early(x: Tensor, rows: Tensor, axis: str) -> Tensor:
    """`take`, for `rows` with one axis. What only the other rows needed is left dead, for the compiler to drop."""
    assert x.names is not None and rows.names is not None
    whole, position, count = x._value, x.names.index(axis), rows._value.shape[0]
    narrowed: dict[tuple[Value, int], Value] = {}

    def rows_of(value: Value, along: int | None) -> Value:
        if along is None:
            return value
        if (value, along) not in narrowed:
            taken = take(Tensor(value).unnamed(), rows.unnamed(), axis=along)
            narrowed[value, along] = shapes.rename(taken._value, value.names)
        return narrowed[value, along]

    for operation, along, axes in _narrowable(context.builder.operations if context.builder else [], whole, position):
        primitive, (result,) = operation.primitive, operation.results
        if isinstance(primitive, shapes.Broadcast | shapes.Reshape):
            primitive = replace(primitive, shape=shapes.with_extent(result.type, along, count).shape)
        with origin(operation):
            narrowed[result, along] = emit_one(primitive, *map(rows_of, operation.operands, axes))
    return Tensor(rows_of(whole, position)).rename(**{axis: rows.names[0]})


def _narrowable(operations: Sequence[Operation], last: Value, axis: int) -> list[tuple[Operation, int, _RowAxes]]:
    """In order, the operations of whose result nothing but the rows is needed, each with the rows' axes."""
    needs: defaultdict[Value, set[int | None]] = defaultdict(set, {last: {axis}})
    found = []
    for operation in reversed(operations):
        if not (wanted := set[int | None]().union(*(needs[result] for result in operation.results))):
            continue
        along = next(iter(wanted)) if len(wanted) == len(operation.results) == 1 else None
        axes = None if along is None else _row_axes(operation, along)
        if along is not None and axes is not None:
            found.append((operation, along, axes))
        for operand, own in zip(operation.operands, axes or [None] * len(operation.operands)):
            needs[operand].add(own)
    return found[::-1]


def _row_axes(operation: Operation, axis: int) -> _RowAxes | None:
    """None unless each row of the result follows from that row of the operands."""
    primitive, operands, (result,) = operation.primitive, operation.operands, operation.results
    if isinstance(primitive, Normalize | Rope):
        mixed = primitive.axes if isinstance(primitive, Normalize) else (result.rank - 1,)
        return None if axis in mixed else [axis] * len(operands)
    labels = primitive.labels(*types_of(operands)) if isinstance(primitive, _BY_LABELS) else None
    if labels is None or (label := labels.results[0][axis]) is None:
        return None
    axes = [list(own).index(label) if label in own else None for own in labels.operands]
    # A reshape also gives one label to two axes of which one is a multiple of the other.
    are_rows = all(x.shape[own] == result.shape[axis] for x, own in zip(operands, axes) if own is not None)
    return axes if are_rows else None
