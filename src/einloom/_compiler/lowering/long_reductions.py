"""A reduction with too few results to share among threads goes through partial results.

Their number follows from the shape, never from the threads.
"""

from __future__ import annotations

from einloom._ir.extents import largest_size, lower_bound, product, upper_bound
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.reducing import Reduce
from einloom._ops.reductions import reduce
from einloom._ops.rules import other_axes
from einloom._ops.shapes import narrow, reshape
from einloom._storage.dtypes import HALVES

# A reduction of this many elements is worth more threads than it has results.
LONG_REDUCTION = 1 << 17
_PARTS = 64
_FEWEST_PARTS, _MOST_PARTS = 16, 4096  # that the axes may give as they are
_FEW_COLUMNS = 128  # a vector takes many of these at once
_LONG_ROW, _ENOUGH_ROWS = 1 << 15, 128  # on a GPU

_COMBINE = {"sum": ew.add, "max": ew.maximum, "min": ew.minimum}


def in_two_levels(primitive: Reduce, x: Value) -> Value | None:
    kept = other_axes(x.rank, primitive.axes)
    long = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    if largest_size(x.shape) < LONG_REDUCTION or x.dtype in HALVES:
        return None
    results = largest_size(tuple(x.shape[axis] for axis in kept))
    columns = upper_bound(x.shape[long[-1]]) if long[-1] in kept else 0
    if results > 1 and not (results <= _FEW_COLUMNS and results < _FEWEST_PARTS * columns):
        return None

    reduced, parts = [axis for axis in long if axis in primitive.axes], 1
    for number, axis in enumerate(reduced):
        parts *= upper_bound(x.shape[axis])
        extent, inner = x.shape[axis], reduced[number + 1 :]
        if inner and parts >= _FEWEST_PARTS and (parts <= _MOST_PARTS or not isinstance(extent, int)):
            partial = reduce(primitive.kind, x, inner)
            remaining = other_axes(x.rank, inner)
            return reduce(primitive.kind, partial, [at for at, own in enumerate(remaining) if own not in kept])
        if isinstance(extent, int) and extent >= 2 * _PARTS:
            return _in_parts_of(primitive, x, axis, extent)
    return None


def across_blocks(primitive: Reduce, x: Value) -> Value | None:
    """A GPU gives a row to one block, and needs hundreds of blocks. So long rows are cut up if they may be few."""
    kept = tuple(x.shape[axis] for axis in other_axes(x.rank, primitive.axes))
    if len(primitive.axes) != 1 or x.dtype in HALVES or lower_bound(product(kept)) >= _ENOUGH_ROWS:
        return None
    (axis,) = primitive.axes
    extent = x.shape[axis]
    return _in_parts_of(primitive, x, axis, extent) if isinstance(extent, int) and extent >= _LONG_ROW else None


def _in_parts_of(primitive: Reduce, x: Value, axis: int, extent: int) -> Value:
    kind, length = primitive.kind, extent // _PARTS
    evenly = narrow(x, axis, 0, _PARTS * length)
    parts = reshape(evenly, (*x.shape[:axis], _PARTS, length, *x.shape[axis + 1 :]))
    inner = [own + 1 for own in primitive.axes if own >= axis]
    result = reduce(kind, reduce(kind, parts, inner), [own for own in primitive.axes if own <= axis])
    if extent % _PARTS == 0:
        return result
    rest = narrow(x, axis, _PARTS * length, extent % _PARTS)
    return _COMBINE[kind](result, reduce(kind, rest, primitive.axes))
