"""Writing into a box of a tensor whose place is known when the program is traced."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent, Shape, product
from einloom._ir.primitive import Composite, Labels, Linear, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.indexing import Scatter
from einloom._ops.rules import present, require
from einloom._ops.shapes import Slice, broadcast, full, iota, map_all, narrow, or_zeros, reshape
from einloom._records import record
from einloom._storage.dtypes import Array


@record
class UpdateSlices(Composite):
    """Replaces the elements from `starts`, `steps` apart, by the updates, which have the table's rank."""

    name = "update_slices"
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def slices(self, table: Shape, updates: Shape) -> list[Slice]:
        """One for each axis that is not written whole and in order."""
        parts = map(Slice, range(len(table)), self.starts, updates, self.steps)
        return [part for part in parts if (part.start, part.size, part.step) != (0, table[part.axis], 1)]

    def infer(self, table: TensorType, updates: TensorType) -> TensorType:
        same_rank = len(table.shape) == len(updates.shape) == len(self.starts)
        require(same_rank and table.dtype == updates.dtype, self, table, updates)
        for part in self.slices(table.shape, updates.shape):
            part.infer(table)  # raises if it leaves its axis
        return table

    def reference(self, table: Array, updates: Array) -> Array:
        box = result = np.array(table, order="C")
        for part in self.slices(table.shape, updates.shape):
            box = part.reference(box)
        box[...] = updates
        return result

    def decompose(self, table: Value, updates: Value) -> Sequence[Value]:
        """One scatter, into the axes from the first that is sliced to the last, taken as one."""
        sliced = [part.axis for part in self.slices(table.shape, updates.shape)]
        if not sliced:
            return [updates]
        first, stop = sliced[0], sliced[-1] + 1
        grid, terms = updates.shape[first:stop], []
        for axis in range(first, stop):
            along = ew.add(ew.multiply(iota(grid, axis - first), self.steps[axis]), self.starts[axis])
            terms.append(ew.multiply(along, product(table.shape[axis + 1 : stop])))
        positions = broadcast(present(ew.total(terms)), updates.shape, range(first, stop))
        merged = reshape(table, (*table.shape[:first], product(table.shape[first:stop]), *table.shape[stop:]))
        return [reshape(emit_one(Scatter(first, add=False), merged, positions, updates), table.shape, table.names)]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return emit(self, *operands), emit(self, *[or_zeros(t, x.type) for t, x in zip(tangents, operands)])

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        cotangent, (table, updates) = present(cotangents[0]), operands
        of_updates = cotangent
        for part in self.slices(table.shape, updates.shape):
            of_updates = narrow(of_updates, part.axis, part.start, part.size, part.step)
        return [emit_one(self, cotangent, full(0, updates.type)) if isinstance(table, Linear) else None, of_updates]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(UpdateSlices((0, *self.starts), (1, *self.steps)), *map_all(operands, mapped, size))

    def labels(self, table: TensorType, updates: TensorType) -> Labels:
        sliced = {part.axis for part in self.slices(table.shape, updates.shape)}
        labels = [None if axis in sliced else axis for axis in range(len(table.shape))]
        return Labels([labels, labels], [labels])
