"""Operations and graphs of them. Both are immutable, and compare by identity."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from einloom._errors import Location
from einloom._ir.primitive import Primitive
from einloom._ir.value import Value


def bodies_of(primitive: Primitive) -> dict[str, Graph]:
    """The graphs that a loop, a branch or a call runs, by the names of their fields."""
    return {name: getattr(primitive, name) for name in primitive.body_fields}


def with_bodies(primitive: Any, change: Callable[[Graph], Graph]) -> Any:
    if not primitive.body_fields:
        return primitive
    return dataclasses.replace(primitive, **{name: change(body) for name, body in bodies_of(primitive).items()})


def has_effects(primitive: Primitive) -> bool:
    """Whether it is an effect, or runs one."""
    if not primitive.body_fields:
        return primitive.is_effect
    return any(body.has_effects for body in bodies_of(primitive).values())


class Operation:
    __slots__ = ("has_effects", "location", "operands", "primitive", "results")

    def __init__(
        self, primitive: Primitive, operands: Sequence[Value], results: Sequence[Value], location: Location | None
    ) -> None:
        self.primitive = primitive
        self.operands = tuple(operands)
        self.results = tuple(results)
        self.location = location
        self.has_effects = has_effects(primitive)


class Graph:
    """Operations in order. An operand is an input, an earlier result or a concrete value."""

    __slots__ = ("has_effects", "inputs", "operations", "outputs")

    def __init__(self, inputs: Iterable[Value], operations: Iterable[Operation], outputs: Iterable[Value]) -> None:
        self.inputs = tuple(inputs)
        self.operations = tuple(operations)
        self.outputs = tuple(outputs)
        self.has_effects = any(operation.has_effects for operation in self.operations)

    def pruned(self, outputs: Iterable[Value] | None = None) -> Graph:
        """The graph without dead code; with `outputs`, the part that computes those. Effects are never dead."""
        kept_outputs = self.outputs if outputs is None else tuple(outputs)
        needed = set(kept_outputs)
        kept = []
        for operation in reversed(self.operations):
            if operation.has_effects or not needed.isdisjoint(operation.results):
                needed.update(operation.operands)
                kept.append(operation)
        return Graph(self.inputs, reversed(kept), kept_outputs)

    def constants(self) -> list[Value]:
        """The concrete values that it uses, each once, in order."""
        return [value for value in self.uses() if value.scope is None]

    def primitives(self) -> Iterator[Primitive]:
        """Of its operations, and of those in their bodies."""
        for operation in self.operations:
            yield operation.primitive
            for name in operation.primitive.body_fields:
                yield from getattr(operation.primitive, name).primitives()

    def uses(self) -> Counter[Value]:
        """How often each value is an operand or an output, in the order of their first uses."""
        return Counter([*(operand for operation in self.operations for operand in operation.operands), *self.outputs])

    def dependents(self, sources: Iterable[Value]) -> set[Value]:
        """`sources` and every value computed from them."""
        reached = set(sources)
        for operation in self.operations:
            if not reached.isdisjoint(operation.operands):
                reached.update(operation.results)
        return reached
