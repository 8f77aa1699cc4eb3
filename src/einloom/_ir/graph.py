"""Values, operations and programs. All are immutable and compare by identity."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from einloom._errors import DonatedError, Location
from einloom._ir.extents import Shape
from einloom._ir.types import Names, TensorType
from einloom._storage.dtypes import Array, DType, convert
from einloom._storage.storage import Storage

if TYPE_CHECKING:
    from einloom._ir.primitive import Primitive


class Scope:
    """Stands for one trace, so that a value which outlives its trace can be recognised."""

    __slots__ = ("open",)

    def __init__(self) -> None:
        self.open = True


class Value:
    """Either traced, and then it has a scope, or concrete, and then it has storage until it is donated."""

    __slots__ = ("scope", "storage", "type", "wrapped")

    def __init__(self, type_: TensorType, scope: Scope | None = None, storage: Storage | None = None) -> None:
        self.type = type_
        self.scope = scope
        self.storage = storage
        self.wrapped = False  # in a Tensor

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def names(self) -> Names:
        return self.type.names

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def stored(self) -> Storage:
        if self.storage is None:
            raise DonatedError(
                f"this tensor, {self.type}, was donated to a jitted function and no longer has values; "
                "use that function's result, or leave the argument out of donate_argnums"
            )
        return self.storage


def constant(array: Array, names: Names = None) -> Value:
    """A concrete value over `array`, which nobody may change afterwards."""
    return Value(TensorType(array.dtype, array.shape, names), None, Storage(array))


def scalar(number: Any, dtype: DType) -> Value:
    return constant(convert(np.asarray(number), dtype))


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
    """A program: operations in order. An operand is an input, an earlier result or a concrete value."""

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


def types_of(values: Iterable[Value]) -> list[TensorType]:
    return [value.type for value in values]
