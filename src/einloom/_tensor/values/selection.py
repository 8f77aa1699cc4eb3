"""The elements that a subscript selects: their axes, and how to read and to write them.

Gathers and scatters work along one axis. So the axes from the first that needs one to the last are taken as one, the
span, which costs nothing for a contiguous tensor. For `x[:, rows, 1:, columns, :]` on a tensor `[a, b, c, d, e]`:

    table      [a, b * c * d, e]
    positions  [n, c - 1], rows * c * d + (1 + iota) * d + columns, and only repeated along a and e
    gathered   [a, n, c - 1, e]
    result     [n, a, c - 1, e], since NumPy puts the arrays' axes first when a slice parts them
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from einloom._ir.builder import emit_one, tracing
from einloom._ir.extents import Extent, largest_size, product, static_shape
from einloom._ir.types import TensorType, select_axes
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.indexing import Gather, Scatter
from einloom._ops.rules import present
from einloom._ops.slice_update import UpdateSlices
from einloom._storage.dtypes import INT32, INT64
from einloom._tensor.values.alignment import require_alike, require_same_extent
from einloom._tensor.values.entries import (
    ArrayEntry,
    IntegerEntry,
    SliceEntry,
    SubscriptEntry,
    bad_subscript,
    whole_axis,
)
from einloom._tensor.values.operands import show
from einloom._tensor.values.positions import checked_indices

# From the table's axis, and the axes of the positions along which they are only repeated.
MakeScatter: TypeAlias = Callable[[int, tuple[int, ...]], Scatter]


class _Placed(NamedTuple):
    """Integers, and for each of their axes its number among those of the selection."""

    value: Value
    axes: Sequence[int]


class _SpanPositions(NamedTuple):
    axis: int  # of the table, where the span is
    positions: Value
    order: list[int]  # the selection's axis for each of those of the positions
    alike: tuple[int, ...]


class Selection:
    """`type` is that of `x[...]`. The entries hold no mask."""

    def __init__(self, x: Value, entries: Sequence[SubscriptEntry]) -> None:
        self._x = x
        self._arrays = [entry for entry in entries if isinstance(entry, ArrayEntry)]
        self._entries = {e.axis: e for e in entries if isinstance(e, SliceEntry | IntegerEntry | ArrayEntry)}
        kept = [entry for entry in entries if entry is None or isinstance(entry, SliceEntry)]
        shape = [1 if entry is None else entry.size for entry in kept]
        names = [x.names[entry.axis] for entry in kept if entry is not None] if x.names else []

        shaped = [entry for entry in self._arrays if entry.indices.rank]
        if any(entry.indices.names for entry in shaped):
            require_alike("indexing", [*([x] if kept else []), *[entry.indices for entry in shaped]])
            added = _named_axes(TensorType(x.dtype, tuple(shape), tuple(names)), shaped)
            new_shape, new_names = list(added.values()), list(added)
        else:
            new_shape, new_names = _broadcast_shape(shaped), []
            if x.names and shaped:  # a list of positions keeps the name of its axis, and several that of the first
                require_alike("indexing", [x, *[entry.indices for entry in shaped if entry.indices.rank > 1]])
                new_names = [x.names[entry.axis] for entry in shaped if entry.axis is not None][:1]

        place = _place_of_new_axes(entries, by_numpy=x.names is None) if shaped else 0
        shape[place:place], names[place:place] = new_shape, new_names
        self.type = TensorType(x.dtype, tuple(shape), tuple(names) or None)
        self._new = range(place, place + len(new_shape))
        others = [axis for axis in range(len(shape)) if axis not in self._new]
        self.kept_axes = {entry.axis: axis for entry, axis in zip(kept, others) if entry is not None}

    def may_repeat(self) -> bool:
        """Whether an element can be selected twice."""
        if largest_size(tuple(self.type.shape[axis] for axis in self._new)) <= 1:
            return False
        shaped = {e.axis: e.indices for e in self._arrays if e.axis is not None and e.indices.rank}
        extents = static_shape(tuple(self._x.shape[axis] for axis in shaped))
        known = all(indices.scope is None and indices.names is None for indices in shaped.values())
        if not (tracing() and known and extents and all(extents)):  # looking pays only for a program
            return True
        flat = np.ravel_multi_index([indices.stored().read() for indices in shaped.values()], extents, mode="wrap")
        return len(np.unique(flat)) < np.size(flat)

    def read(self) -> Value:
        span, table = _span([entry.axis for entry in self._arrays if entry.axis is not None]), self._x
        for axis in range(table.rank):
            if axis not in span:
                table = shapes.narrow(table, *self._as_slice(axis))
        if not span:
            if 0 in self.type.shape and 0 not in table.shape:  # by a False
                return shapes.full(0, self.type)
            return shapes.reshape(table, self.type.shape, self.type.names)
        lookup = self._lookup(span)
        gathered = emit_one(Gather(lookup.axis), self._merged(table, span), lookup.positions)
        ordered = shapes.permute(gathered, shapes.sorting(lookup.order))
        return shapes.reshape(ordered, self.type.shape, self.type.names)

    def is_box(self) -> bool:
        """Whether it has only slices and integers, whose starts are static."""
        if any(entry.axis is not None for entry in self._arrays):
            return False
        return all(isinstance(self._as_slice(axis).start, int) for axis in range(self._x.rank))

    def write_box(self, values: Value) -> Value:
        """`x` with `values`, of the selection's shape, in place of the selection."""
        x, box = self._x, [self._as_slice(axis) for axis in range(self._x.rank)]
        if 0 in self.type.shape:
            return x
        values = shapes.reshape(values, tuple(part.size for part in box), x.names)
        if all(part == whole_axis(x, part.axis) for part in box):
            return values
        starts = static_shape(tuple(part.start for part in box))
        assert starts is not None
        return emit_one(UpdateSlices(starts, tuple(part.step for part in box)), x, values)

    def scatter(self, table: Value, values: Value, make: MakeScatter) -> Value:
        """`table`, which has the shape of `x`, after a scatter of `values`. It touches no other element."""
        span = _span([axis for axis in range(table.rank) if self._entries[axis] != whole_axis(table, axis)])
        assert span, "whole axes are a box"
        lookup = self._lookup(span)
        in_selection = select_axes(self.type, sorted(lookup.order))
        values = shapes.reshape(values, in_selection.shape, in_selection.names)
        values = shapes.permute(values, shapes.inverse(shapes.sorting(lookup.order)))
        written = emit_one(make(lookup.axis, lookup.alike), self._merged(table, span), lookup.positions, values)
        return shapes.reshape(written, table.shape, table.names)

    def _as_slice(self, axis: int) -> SliceEntry:
        entry = self._entries[axis]
        assert not isinstance(entry, ArrayEntry)
        return SliceEntry(axis, entry.position, 1, 1) if isinstance(entry, IntegerEntry) else entry

    def _merged(self, table: Value, span: range) -> Value:
        """With one axis for the span, and none for the integers outside it."""
        axes = sorted({span.start, *[axis for axis in self.kept_axes if axis not in span]})
        merged = select_axes(table.type, axes)
        merged = shapes.with_extent(merged, axes.index(span.start), product(table.shape[span.start : span.stop]))
        return shapes.reshape(table, merged.shape, merged.names if len(span) == 1 else None)

    def _lookup(self, span: range) -> _SpanPositions:
        before = [own for axis, own in self.kept_axes.items() if axis < span.start]
        inside = [own for axis, own in self.kept_axes.items() if axis in span]
        after = [own for axis, own in self.kept_axes.items() if axis >= span.stop]
        order = [*before, *sorted([*self._new, *inside]), *after]

        terms: list[_Placed] = []
        offset: Extent = 0
        for axis in span:
            entry, stride = self._entries[axis], product(self._x.shape[axis + 1 : span.stop])
            if isinstance(entry, ArrayEntry):
                terms.append(_scaled(self._placed(axis, entry.indices), stride))
                continue
            offset = offset + self._as_slice(axis).start * stride
            if isinstance(entry, SliceEntry):
                counting = _Placed(shapes.iota((entry.size,), 0), [self.kept_axes[axis]])
                terms.append(_scaled(counting, entry.step * stride))

        # Summed before they are broadcast over the other axes, so that kernels see which axes the positions ignore.
        varying = [axis for axis in order if any(axis in term.axes for term in terms)]
        parts = [self._spread(term, varying) for term in terms]
        if offset != 0 or not parts:
            parts.append(ew.lift(offset, TensorType(INT64, select_axes(self.type, varying).shape)))
        flat = present(ew.total(parts))
        if tracing() and len(terms) > 1 and largest_size(self._x.shape[span.start : span.stop]) < 2**31:
            flat = ew.cast(ew.cast(flat, INT32), INT64)  # a kernel stores them for the next, which widens as it reads
        positions = self._spread(_Placed(flat, varying), order)
        shared = {*before, *after} - set(varying)
        return _SpanPositions(len(before), positions, order, tuple(i for i, axis in enumerate(order) if axis in shared))

    def _placed(self, axis: int, indices: Value) -> _Placed:
        # As in NumPy, arrays that broadcast to nothing are not checked.
        if not indices.rank or all(self.type.shape[own] != 0 for own in self._new):
            indices = checked_indices(self._x, axis, indices)
        if indices.names and self.type.names:
            return _Placed(indices, [self.type.names.index(name) for name in indices.names])
        aligned = zip(self._new[len(self._new) - indices.rank :], indices.shape)
        unstretched = [own for own, extent in aligned if extent == self.type.shape[own]]
        return _Placed(shapes.reshape(indices, tuple(self.type.shape[own] for own in unstretched)), unstretched)

    def _spread(self, placed: _Placed, axes: list[int]) -> Value:
        """Broadcast to these axes of the selection, in this order."""
        target, places = select_axes(self.type, axes), [axes.index(axis) for axis in placed.axes]
        return shapes.broadcast_in_any_order(placed.value, target.shape, places, target.names)


def _span(axes: Sequence[int]) -> range:
    return range(min(axes), max(axes) + 1) if axes else range(0)


def _scaled(placed: _Placed, factor: Extent) -> _Placed:
    return placed if factor == 1 else _Placed(ew.multiply(placed.value, factor), placed.axes)


def _broadcast_shape(arrays: Sequence[ArrayEntry]) -> list[Extent]:
    if (shape := shapes.stretched_shape([entry.indices.shape for entry in arrays])) is None:
        listed = " and ".join(show(entry.indices) for entry in arrays)
        raise bad_subscript(f"indexing: the indices {listed} do not broadcast; extents must be equal or 1")
    return list(shape)


def _named_axes(kept: TensorType, arrays: Sequence[ArrayEntry]) -> dict[str, Extent]:
    """Those that the indices add. One that is named like an axis which stays is matched with it instead."""
    holders = dict.fromkeys(kept.names or (), kept)
    added: dict[str, Extent] = {}
    for entry in arrays:
        for name, extent in zip(entry.indices.names or (), entry.indices.shape):
            if name in holders:
                require_same_extent("indexing", name, holders[name], entry.indices)
            else:
                holders[name], added[name] = entry.indices.type, extent
    return added


def _place_of_new_axes(entries: Sequence[SubscriptEntry], by_numpy: bool) -> int:
    """Where the first array stands. NumPy counts integers as arrays too, and goes to the front if they are parted."""
    arrays = [i for i, entry in enumerate(entries) if isinstance(entry, ArrayEntry | IntegerEntry)]
    if by_numpy and arrays[-1] - arrays[0] >= len(arrays):
        return 0
    first = next(i for i, entry in enumerate(entries) if isinstance(entry, ArrayEntry) and entry.indices.rank)
    return sum(entry is None or isinstance(entry, SliceEntry) for entry in entries[:first])
