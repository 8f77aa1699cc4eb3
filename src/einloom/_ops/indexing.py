"""Gather and scatter along one axis.

The indices have the shape of the gathered values: the table's, with `axis` replaced by any number of axes.
They are broadcast to it, which copies nothing, and `CheckIndex` has already put them in range.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from einloom._errors import DifferentiationError, located
from einloom._ir.builder import current_location, emit, emit_one
from einloom._ir.extents import Extent, Shape, minimum, product
from einloom._ir.primitive import Labels, Linear, NotLinear, Operands, Piece, Primitive, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.rules import LinearMap, addition, known, present, require, shifted
from einloom._ops.shapes import full, iota, map_all, move_axis, narrow, or_zeros, reshape, stretch
from einloom._records import record
from einloom._storage.dtypes import BOOL, INT64, Array

_INDEXED = "indexed"
_NOTHING = -0.0  # adding it changes no number, not even another -0.0


def index_axes(axis: int, table_rank: int, indices_rank: int) -> range:
    """The axes of the indices that take the place of `axis`."""
    return range(axis, axis + indices_rank - table_rank + 1)


def _fits(axis: int, table: TensorType, indices: TensorType) -> bool:
    own = index_axes(axis, len(table.shape), len(indices.shape))
    shared = indices.shape[:axis] + indices.shape[own.stop :]
    return indices.dtype == INT64 and own.stop >= axis and shared == table.shape[:axis] + table.shape[axis + 1 :]


def _positions(axis: int, table: Shape, indices: Array) -> tuple[Array, ...]:
    grid = np.indices(indices.shape, sparse=True)
    return (*grid[:axis], indices, *grid[index_axes(axis, len(table), indices.ndim).stop :])


def _flat_positions(axis: int, table: Any, indices: Array) -> Array:
    """In the order of the indices. Over several axes NumPy would write in the order of their memory."""
    return np.ravel(np.ravel_multi_index(_positions(axis, table, indices), table))


def _labels(axis: int, table: TensorType, indices: TensorType) -> tuple[list[Hashable], list[Hashable]]:
    own = index_axes(axis, len(table.shape), len(indices.shape))
    of_indices: list[Hashable] = list(range(len(indices.shape)))
    return [*of_indices[:axis], _INDEXED, *of_indices[own.stop :]], of_indices


def _within_part(indices: Value, start: int, size: Extent) -> tuple[Value, Value]:
    """Which indices fall into a part of the table, and all of them as positions inside it."""
    moved = ew.subtract(indices, start)
    inside = ew.bitwise_and(ew.less_equal(0, moved), ew.less(moved, size))
    return inside, ew.select(inside, moved, 0)


@record
class Gather(LinearMap):
    name = "gather"
    takes_wide_cotangents = True
    axis: int

    def infer(self, table: TensorType, indices: TensorType) -> TensorType:
        require(_fits(self.axis, table, indices), self, table, indices)
        return replace(indices, dtype=table.dtype)

    def reference(self, table: Array, indices: Array) -> Array:
        return table[_positions(self.axis, table.shape, indices)]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        terms = ew.widen(present(cotangents[0]))
        zeros = full(0, operands[0].type, terms.dtype)
        return [emit_one(Scatter(self.axis, add=True), zeros, known(operands[1]), terms), None]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        if mapped[0]:
            return emit(Gather(self.axis + 1), *map_all(operands, mapped, size))
        return [move_axis(emit_one(self, operands[0], move_axis(operands[1], 0, self.axis)), self.axis, 0)]

    def labels(self, table: TensorType, indices: TensorType) -> Labels:
        of_table, of_indices = _labels(self.axis, table, indices)
        return Labels([of_table, of_indices], [of_indices], addition(table.dtype))

    def shard(self, operands: Sequence[Value], piece: Piece) -> Sequence[Value] | None:
        (table, indices), (result,) = operands, piece.results
        if piece.label != _INDEXED:
            return None
        if table.shape[self.axis] == 0:
            return [full(_NOTHING, result)]
        inside, positions = _within_part(indices, piece.start, table.shape[self.axis])
        return [ew.select(inside, ew.cast(emit_one(self, table, positions), result.dtype), _NOTHING)]


@record
class Scatter(Primitive):
    """Adds updates to the table in the order of the indices, or replaces elements, whose indices must then differ."""

    name = "scatter"
    axis: int
    add: bool

    @property
    def combine(self) -> str | None:
        """The name of the elementwise primitive that joins an update to its element."""
        return ew.add.name if self.add else None

    @property
    def in_order(self) -> bool:
        """Whether updates can meet in one element, so that a back end must make them one after another."""
        return self.combine is not None

    def infer(self, table: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        matching = (updates.dtype, updates.shape) == (table.dtype, indices.shape)
        addable = not self.add or table.dtype != BOOL
        require(_fits(self.axis, table, indices) and matching and addable, self, table, indices, updates)
        return table

    def reference(self, table: Array, indices: Array, updates: Array) -> Array:
        result, positions = np.array(table, order="C"), _positions(self.axis, table.shape, indices)
        if self.add:
            np.add.at(result, positions, updates)
        else:
            result[positions] = updates
        return result

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        table, indices, updates = operands
        results = emit(self, *operands)
        if self.add and tangents[2] is None:
            return results, [tangents[0]]
        return results, emit(self, or_zeros(tangents[0], table.type), indices, or_zeros(tangents[2], updates.type))

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        cotangent, indices = present(cotangents[0]), known(operands[1])
        of_table = cotangent
        if not self.add and isinstance(operands[0], Linear):
            of_table = emit_one(self, cotangent, indices, full(0, operands[2].type))
        of_updates = emit_one(Gather(self.axis), cotangent, indices) if isinstance(operands[2], Linear) else None
        return [of_table, None, of_updates]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(replace(self, axis=self.axis + 1), *map_all(operands, mapped, size))

    def labels(self, table: TensorType, indices: TensorType, updates: TensorType) -> Labels:
        of_table, of_indices = _labels(self.axis, table, indices)
        shared = [label if label in of_table else None for label in of_indices]
        of_table[self.axis] = _INDEXED if self.add else None
        return Labels([of_table, shared, shared], [of_table])

    def shard(self, operands: Sequence[Value], piece: Piece) -> Sequence[Value] | None:
        table, indices, updates = operands
        if piece.label != _INDEXED:
            return None
        if table.shape[self.axis] == 0:
            return [table]
        inside, positions = _within_part(indices, piece.start, table.shape[self.axis])
        return emit(self, table, positions, ew.select(inside, updates, _NOTHING))


@record
class Overwrite(Scatter):
    """Replaces elements in the order of the indices, which may repeat: the last update of an element stays."""

    name = "overwrite"
    add: bool = field(default=False, repr=False)
    alike: tuple[int, ...] = ()  # axes of the indices, shared with the table, along which they are only repeated

    @property
    def in_order(self) -> bool:
        return True

    def reference(self, table: Array, indices: Array, updates: Array) -> Array:
        result = np.array(table, order="C")
        if updates.size:
            result.reshape(-1)[_flat_positions(self.axis, table.shape, indices)] = np.ravel(updates)
        return result

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        of_table, _, of_updates = super().transpose(cotangents, operands)
        if of_updates is not None:
            of_updates = ew.select(self._stays(operands[0].shape, known(operands[1])), of_updates, 0)
        return [of_table, None, of_updates]

    def _stays(self, table: Shape, indices: Value) -> Value:
        """Whether each update is the last of its element: it writes its own number there, and finds it afterwards."""
        distinct = indices
        for axis in self.alike:
            distinct = narrow(distinct, axis, 0, minimum(distinct.shape[axis], 1))
        numbers = reshape(iota((product(distinct.shape),), 0), distinct.shape)
        own = index_axes(self.axis, len(table), indices.rank)
        before, after = distinct.shape[: own.start], distinct.shape[own.stop :]
        blank = full(0, TensorType(INT64, (*before, table[self.axis], *after)))
        written = emit_one(self, blank, distinct, numbers)
        return stretch(ew.equal(emit_one(Gather(self.axis), written, distinct), numbers), indices.shape, indices.names)

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        alike = shifted(self.alike) if mapped[1] else (0, *shifted(self.alike))
        return emit(replace(self, axis=self.axis + 1, alike=alike), *map_all(operands, mapped, size))


@record
class Fold(Scatter):
    """Joins updates to their elements in the order of the indices, by a product, a minimum or a maximum."""

    name = "fold"
    add: bool = field(default=False, repr=False)
    function: ew.Elementwise = ew.multiply

    @property
    def combine(self) -> str:
        return self.function.name

    def reference(self, table: Array, indices: Array, updates: Array) -> Array:
        result = np.array(table, order="C")
        if updates.size:
            ufunc: Any = self.function.function
            ufunc.at(result.reshape(-1), _flat_positions(self.axis, table.shape, indices), np.ravel(updates))
        return result

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        (table, indices, updates), result = operands, emit_one(self, *operands)
        if self.function is not ew.multiply:
            return [result], [self._shared_among_ties(result, operands, tangents)]
        if tangents[2] is not None:
            message = (
                "x.at[index].multiply has no derivative in its values where an index may repeat; "
                "if none does, write x.at[index].set(x[index] * values)"
            )
            raise DifferentiationError(located(message, current_location()))
        return [result], [ew.scale(present(tangents[0]), emit_one(self, full(1, table.type), indices, updates))]

    def _shared_among_ties(self, result: Value, operands: Sequence[Value], tangents: Tangents) -> Value:
        """The mean of the tangents of those among an element and its updates that equal the result."""

        def is_chosen(x: Value, extreme: Value) -> Value:
            return ew.cast(ew.bitwise_or(ew.equal(x, extreme), ew.not_equal(x, x)), x.dtype)

        (table, indices, updates), adding = operands, Scatter(self.axis, add=True)
        of_table, of_updates = (
            is_chosen(table, result),
            is_chosen(updates, emit_one(Gather(self.axis), result, indices)),
        )
        total = full(0, table.type) if tangents[0] is None else ew.scale(tangents[0], of_table)
        if tangents[2] is not None:
            total = emit_one(adding, total, indices, ew.scale(tangents[2], of_updates))
        return ew.divide(total, emit_one(adding, of_table, indices, of_updates))

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        raise NotLinear
