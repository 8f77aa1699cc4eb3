"""`emit`: record an operation in the graph being built, or run it at once when there is none."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias, cast

import numpy as np

from einloom._errors import Location, TraceError, caller_location, located
from einloom._ir.extents import Binding, Polynomial, largest_size, substitute
from einloom._ir.graph import Graph, Operation
from einloom._ir.primitive import Composite, Interpreted, KeepsBlocks, Primitive
from einloom._ir.sharding import Sharding
from einloom._ir.types import TensorType, bind_type, with_encoding
from einloom._ir.value import Scope, Value, types_of
from einloom._storage.allocation import require_room, too_large
from einloom._storage.quantised_storage import InBlocks
from einloom._storage.storage import Source, Storage

Rewrite: TypeAlias = Callable[[Primitive, Sequence[Value]], Sequence[Value] | None]


class RunsEagerly(Protocol):
    """An accelerator's memory. NumPy cannot read it, so an operation on a value that lies there is handed over."""

    def run_eagerly(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]: ...


class Watch(Protocol):
    """Looks at the values that a thread computes, while it is debugging."""

    def run(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        """In place of `run_at_once`."""

    def after_compiled(
        self, graph: Graph, binding: Binding, arguments: Sequence[Source], results: Sequence[Value], at_once: bool
    ) -> None:
        """The arguments still have the values that the call was given.

        `at_once` is for results that the caller reads without their being returned.
        """


class _Context(threading.local):
    builder: Builder | None = None
    # Set while an operation is replayed or transformed, so that what it becomes keeps its source line.
    origin: origin | None = None
    watch: Watch | None = None


context = _Context()


class Builder:
    """Collects operations. Values of enclosing traces that they use become trailing inputs, its `captures`."""

    def __init__(self, rewrite: Rewrite | None = None, sharding: Sharding | None = None) -> None:
        """`sharding` is how the graph will be split. A nested builder has that of the one around it."""
        self.rewrite = rewrite
        self.sharding = sharding
        self.scope = Scope()
        self.inputs: list[Value] = []
        self.operations: list[Operation] = []
        self.producers: dict[Value, Operation] = {}
        self.captures: dict[Value, Value] = {}
        self._constants: dict[Hashable, Value] = {}

    def __enter__(self) -> Builder:
        self._enclosing, context.builder = context.builder, self
        if self.sharding is None and self._enclosing is not None:
            self.sharding = self._enclosing.sharding
        return self

    def __exit__(self, *exception: object) -> None:
        context.builder = self._enclosing
        self.scope.open = False

    def add_inputs(self, types: Iterable[TensorType]) -> list[Value]:
        added = [Value(type_, self.scope) for type_ in types]
        self.inputs += added
        return added

    def own(self, value: Value) -> Value:
        """The value that stands for `value` in this graph."""
        if value.scope is self.scope:
            return value
        if value.scope is not None:
            if value not in self.captures:
                self.captures[value] = Value(value.type, self.scope)
            return self.captures[value]
        storage = value.stored().share()
        key = (id(storage), value.names) if value.shape else (value.dtype, storage.read().tobytes())
        if key not in self._constants:
            self._constants[key] = Value(value.type, None, storage)
        return self._constants[key]

    def append(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        """Record an operation as it is, without consulting the rewrite."""
        results = [Value(type_, self.scope) for type_ in result_types(primitive, types_of(operands))]
        operation = Operation(primitive, operands, results, current_location())
        self.operations.append(operation)
        for result in results:
            self.producers[result] = operation
        return results

    def is_replay(self, primitive: Primitive, operands: Sequence[Value]) -> bool:
        """Whether an operation being emitted is a copy of one in the source graph, rather than made by a rule."""
        source = context.origin
        if source is None or source.operation is None or source.operands is None:
            return False
        return primitive == source.operation.primitive and list(operands) == list(map(self.own, source.operands))

    def finish(self, outputs: Iterable[Value]) -> Graph:
        owned = [self.own(output) for output in outputs]
        return Graph([*self.inputs, *self.captures.values()], self.operations, owned)

    def captures_in(self, graph: Graph) -> dict[Value, Value]:
        """Those that a part of what was recorded still uses."""
        used = graph.uses()
        return {outer: inner for outer, inner in self.captures.items() if inner in used}


def current_location() -> Location | None:
    operation = None if context.origin is None else context.origin.operation
    return caller_location() if operation is None else operation.location


def tracing() -> bool:
    return context.builder is not None


@contextmanager
def eagerly() -> Iterator[None]:
    """Run operations at once, even inside a trace."""
    builder, context.builder = context.builder, None
    try:
        yield
    finally:
        context.builder = builder


class origin:
    """Give the operations emitted inside the source line of `operation`, or with None their own again.

    With `operands`, emitting the operation's primitive on those counts as replaying it.
    """

    __slots__ = ("_enclosing", "operands", "operation")

    def __init__(self, operation: Operation | None, operands: Sequence[Value] | None = None) -> None:
        self.operation, self.operands = operation, operands

    def __enter__(self) -> None:
        self._enclosing, context.origin = context.origin, self

    def __exit__(self, *exception: object) -> None:
        context.origin = self._enclosing


def emit(primitive: Primitive, *operands: Value) -> Sequence[Value]:
    builder = context.builder
    if builder is None:
        return run_at_once(primitive, operands) if context.watch is None else context.watch.run(primitive, operands)
    owned = [builder.own(operand) for operand in operands]
    replacement = None if builder.rewrite is None else builder.rewrite(primitive, owned)
    return builder.append(primitive, owned) if replacement is None else replacement


def emit_one(primitive: Primitive, *operands: Value) -> Value:
    return emit(primitive, *operands)[0]


def result_types(primitive: Primitive, operands: Sequence[TensorType]) -> Sequence[TensorType]:
    if isinstance(primitive, Composite) and not primitive.overrides("infer"):
        return types_of(decomposition(primitive, operands).outputs)
    inferred = primitive.infer(*operands)
    results = (inferred,) if isinstance(inferred, TensorType) else inferred
    for operand in operands:
        if operand._encoding:
            if isinstance(primitive, KeepsBlocks):
                return list(map(with_encoding, results, primitive.encodings(operand.shape, operand._encoding)))
            return [with_encoding(result, None) for result in results]
    return results


def decomposition(composite: Composite, operands: Sequence[TensorType]) -> Graph:
    return build(lambda *values: composite.decompose(*values), operands)


def build(function: Callable[..., Iterable[Value]], types: Iterable[TensorType]) -> Graph:
    """Trace a function that uses no traced values but its arguments."""
    with Builder() as builder:
        return closed(builder, function(*builder.add_inputs(types)))


def closed(builder: Builder, outputs: Iterable[Value]) -> Graph:
    graph = builder.finish(outputs)
    if builder.captures:
        raise foreign_value(next(iter(builder.captures)))
    return graph


def foreign_value(value: Value) -> TraceError:
    assert value.scope is not None
    if value.scope.open:
        problem = "belongs to an enclosing trace and cannot be used here; pass it as an argument"
    else:
        problem = "escaped from the transform that traced it; return it from the function instead of storing it"
    return TraceError(located(f"the traced tensor {value.type} {problem}", caller_location()))


def run_at_once(primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
    for operand in operands:
        if operand.scope is not None:
            raise foreign_value(operand)
    if isinstance(primitive, Interpreted):
        return primitive.interpret(*operands)
    for operand in operands:
        if not (storage := operand.stored()).on_host:
            return cast(RunsEagerly, storage.memory).run_eagerly(primitive, operands)
    if isinstance(primitive, Composite) and not primitive.overrides("reference"):
        return primitive.decompose(*operands)
    types = result_types(primitive, types_of(operands))
    if isinstance(primitive, KeepsBlocks) and any(type_._encoding for type_ in types):
        views = primitive.view_blocks(cast(InBlocks, operands[0].stored()), types)
        return [Value(type_, None, view) for type_, view in zip(types, views)]
    size = sum(largest_size(type_.shape) * type_.dtype.itemsize for type_ in types)
    require_room(types[0] if types else primitive.name, size)
    try:
        with np.errstate(all="ignore"):
            computed = primitive.reference(*[operand.stored().read() for operand in operands])
    except MemoryError:
        raise too_large(f"the result of {primitive.name}", size) from None
    arrays = [np.asarray(array) for array in (computed if isinstance(computed, list) else [computed])]
    assert [(a.dtype, a.shape) for a in arrays] == [(t.dtype, t.shape) for t in types], primitive
    return [Value(type_, None, Storage(array)) for type_, array in zip(types, arrays)]


def replay(graph: Graph, arguments: Sequence[Value], binding: Binding | None = None) -> list[Value]:
    """Emit a graph's operations on new arguments. Outside a trace, this is the reference interpreter."""
    assert len(arguments) == len(graph.inputs)
    values = dict(zip(graph.inputs, arguments))
    last_user: dict[Value, Operation | None] = {v: op for op in graph.operations for v in op.operands}
    last_user.update(dict.fromkeys(graph.outputs))
    for operation in graph.operations:
        primitive = bind_parameters(operation.primitive, binding) if binding else operation.primitive
        operands = [values.get(operand, operand) for operand in operation.operands]
        with origin(operation, operands):
            values.update(zip(operation.results, emit(primitive, *operands)))
        for operand in operation.operands:
            if last_user[operand] is operation:
                values.pop(operand, None)
    return [values.get(output, output) for output in graph.outputs]


def bind_parameters(parameter: Any, binding: Binding) -> Any:
    """A primitive, or a part of one, with its symbols replaced."""
    if isinstance(parameter, Polynomial):
        return substitute(parameter, binding)
    if type(parameter) is tuple:
        return tuple(bind_parameters(item, binding) for item in parameter)
    if isinstance(parameter, TensorType):
        return bind_type(parameter, binding)
    if isinstance(parameter, Graph):
        types = [bind_type(value.type, binding) for value in parameter.inputs]
        return build(lambda *values: replay(parameter, values, binding), types)
    if isinstance(parameter, Primitive) and dataclasses.is_dataclass(parameter):
        fields = {f.name: bind_parameters(getattr(parameter, f.name), binding) for f in dataclasses.fields(parameter)}
        return type(parameter)(**fields)
    return parameter
