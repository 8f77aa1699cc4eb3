"""A user's score function inside attention: a graph of scalars, which is applied to every pair of a query and a key.

The graph's first input is the score. Each of the others is a *read*, which attention has an operand for:

    side     the operand                  the graph's input
    query    [*shared, *group, queries]   the query's element
    key      [*shared, keys]              the key's element
    table    [*shared, entries]           the vector, which exactly one `Gather` looks into

All its other operations are `Pointwise`, and its one output is the new score. `_passes/score_splitting.py` brings a
traced function to this form.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, TypeAlias

from einloom._ir.builder import emit_one
from einloom._ir.graph import Graph, Operation
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops.indexing import Gather
from einloom._ops.shapes import broadcast, full

ReadSide: TypeAlias = Literal["query", "key", "table"]


class ScoreGraph(Graph):
    """Compares by what it computes. The function is traced anew for each call, which must not cost a new program."""

    __slots__ = ("_key",)

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.inputs, graph.operations, graph.outputs)
        defined = [*graph.inputs, *(operation.results[0] for operation in graph.operations)]
        numbers = {value: number for number, value in enumerate(defined)}

        def identity(value: Value) -> Hashable:
            return numbers[value] if value in numbers else (value.dtype, value.stored().read().tobytes())

        operations = [(operation.primitive, *map(identity, operation.operands)) for operation in graph.operations]
        self._key = *types_of(graph.inputs), *operations, identity(graph.outputs[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScoreGraph) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Rescoring:
    """Emits a score graph on scores of any shape, which `reads` have too unless they are tables."""

    def __init__(self, graph: Graph, scores: Value, reads: Sequence[Value]) -> None:
        self._graph, self._shape = graph, scores.shape
        self._values = dict(zip(graph.inputs, [scores, *reads]))
        self._lookups: dict[Value, Operation] = {}  # by their table
        for operation in graph.operations:
            primitive, operands = operation.primitive, list(map(self._value, operation.operands))
            if isinstance(primitive, Gather):
                primitive = Gather(operands[0].rank - 1)
                self._lookups[operation.operands[0]] = operation
            self._values[operation.results[0]] = emit_one(primitive, *operands)
        self.result = self._value(graph.outputs[0])

    def _value(self, inner: Value) -> Value:
        return broadcast(inner, self._shape, ()) if inner.scope is None else self._values[inner]

    def _element(self, read: int | None) -> Value:
        """What the graph has of a read for one pair. None stands for the score, here and below."""
        given = self._graph.inputs[0 if read is None else 1 + read]
        return self._lookups[given].results[0] if given in self._lookups else given

    def indices(self, read: int) -> Value:
        """Where each pair looks into a table."""
        return self._value(self._lookups[self._graph.inputs[1 + read]].operands[1])

    def push(self, changes: Mapping[int | None, Value]) -> Value | None:
        """The result's tangent, from those of each pair's elements."""
        tangents: dict[Value, Value | None] = {self._element(read): change for read, change in changes.items()}
        for operation in self._graph.operations:
            incoming = [tangents.get(operand) for operand in operation.operands]
            if any(tangent is not None for tangent in incoming):
                _, outgoing = operation.primitive.jvp(list(map(self._value, operation.operands)), incoming)
                tangents[operation.results[0]] = outgoing[0]
        return tangents.get(self._graph.outputs[0])

    def pull(self, cotangent: Value, read: int | None = None) -> Value:
        """The cotangent of each pair's element. A map from one number to another is its own transpose."""
        element = self._value(self._element(read))
        if element.dtype == cotangent.dtype:
            pulled = self.push({read: cotangent})
        else:
            slope = self.push({read: full(1, element.type)})
            pulled = slope and ew.scale(cotangent, slope)
        return pulled or full(0, cotangent.type)
