"""The parts of a score function that run before attention, each vectorised over just the positions that it uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from einloom._ir.builder import build, emit, replay
from einloom._ir.extents import Extent, Shape, product
from einloom._ir.graph import Graph
from einloom._ir.primitive import Primitive
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.attention import AttentionOperands
from einloom._passes.batch import stacked, vectorize
from einloom._storage.dtypes import INT64, DType


class OnGrid(NamedTuple):
    """A value computed before attention. Its first axes are these of the grid `[*rows, keys, distances]`.

    Its own axes follow, unless it has only one element for each position.
    """

    value: Value
    axes: tuple[int, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def own_shape(self) -> Shape:
        return self.value.shape[len(self.axes) :]


class ScoreGrid:
    """Its axes are `[*rows, keys, distances]`. The last has an entry for each difference of a query and a key."""

    def __init__(self, operands: AttentionOperands[Value]) -> None:
        rows, keys = operands.limit.shape, operands.k.shape[-2]
        self.shape = (*rows, keys, rows[-1] + keys)
        self.shared = tuple(range(operands.k.rank - 2))
        self.query, self.key, self.distance = range(len(rows) - 1, len(rows) + 2)

    def extents(self, axes: Sequence[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def position(self, axis: int) -> OnGrid:
        return OnGrid(shapes.iota((self.shape[axis],), 0), (axis,))

    def place(self, value: Value, axes: Sequence[int] = ()) -> OnGrid:
        single = product(value.shape[len(axes) :]) == 1
        return OnGrid(shapes.reshape(value, value.shape[: len(axes)] if single else value.shape), tuple(axes))

    def number(self, number: Extent, dtype: DType = INT64) -> OnGrid:
        return OnGrid(ew.lift(number, TensorType(dtype, ())))

    def is_small(self, operands: Sequence[OnGrid]) -> bool:
        """Whether a result of these would be the same for many pairs."""
        return len({axis for x in operands for axis in x.axes if axis >= self.query}) <= 1

    def spread(self, x: OnGrid, axes: Sequence[int]) -> Value:
        own = range(len(axes), len(axes) + len(x.own_shape))
        return shapes.broadcast(x.value, self.extents(axes) + x.own_shape, [*map(axes.index, x.axes), *own])

    def compute(self, primitive: Primitive, operands: Sequence[OnGrid], types: Sequence[TensorType]) -> list[OnGrid]:
        """`types` are what the primitive takes at one position."""
        axes = sorted({axis for x in operands for axis in x.axes})
        graph = build(lambda *values: emit(primitive, *values), [TensorType(own.dtype, own.shape) for own in types])
        for axis in reversed(axes):
            graph = _over_axis(graph, [axis in x.axes for x in operands], self.shape[axis])
        values = [shapes.reshape(x.value, own.shape) for x, own in zip(operands, graph.inputs)]
        return [self.place(result, axes) for result in replay(graph, values)]


def _over_axis(graph: Graph, mapped: Sequence[bool], size: Extent) -> Graph:
    types = [stacked(own.type, size) if has else own.type for own, has in zip(graph.inputs, mapped)]
    return build(lambda *values: shapes.map_all(*vectorize(graph, values, mapped, size), size), types)
