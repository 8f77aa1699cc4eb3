"""Operations and graphs of them. Both are immutable, and compare by identity."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from einloom._errors import Location
from einloom._ir.primitive import Primitive
from einloom._ir.value import Value


class Operation:
    __slots__ = ("location", "operands", "primitive", "results")

    def __init__(
        self, primitive: Primitive, operands: Sequence[Value], results: Sequence[Value], location: Location | None
    ) -> None:
        self.primitive = primitive
        self.operands = tuple(operands)
        self.results = tuple(results)
        self.location = location


class Graph:
    """Operations in order. An operand is an input, an earlier result or a concrete value."""

    __slots__ = ("inputs", "operations", "outputs")

    def __init__(self, inputs: Iterable[Value], operations: Iterable[Operation], outputs: Iterable[Value]) -> None:
        self.inputs = tuple(inputs)
        self.operations = tuple(operations)
        self.outputs = tuple(outputs)

    def pruned(self, outputs: Iterable[Value] | None = None) -> Graph:
        """The graph without dead code; with `outputs`, the part that computes those."""
        kept_outputs = self.outputs if outputs is None else tuple(outputs)
        needed = set(kept_outputs)
        kept = []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.results):
                needed.update(operation.operands)
                kept.append(operation)
        return Graph(self.inputs, reversed(kept), kept_outputs)

    def constants(self) -> list[Value]:
        """The concrete values that it uses, each once, in order."""
        used = [*(operand for operation in self.operations for operand in operation.operands), *self.outputs]
        return [value for value in dict.fromkeys(used) if value.scope is None]

    def dependents(self, sources: Iterable[Value]) -> set[Value]:
        """`sources` and every value computed from them."""
        reached = set(sources)
        for operation in self.operations:
            if not reached.isdisjoint(operation.operands):
                reached.update(operation.results)
        return reached
