"""Vectorising a graph over a new first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einloom._ir.builder import Builder, decomposition, emit, origin
from einloom._ir.extents import Extent
from einloom._ir.graph import Graph
from einloom._ir.primitive import Composite, Primitive
from einloom._ir.types import TensorType, select_axes
from einloom._ir.value import Value, types_of
from einloom._ops.shapes import map_all


class MapsSomeResults(Primitive):
    """A primitive of which some results may stay the same for all rows."""

    def batch_some(
        self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent
    ) -> tuple[Sequence[Value], list[bool]]:
        """In place of `batch`. Also says which results have the new axis."""
        raise NotImplementedError


def map_some(values: Sequence[Value], mapped: Sequence[bool], wanted: Sequence[bool], size: Extent) -> list[Value]:
    """Give the batch axis to those that are `wanted` with it and lack it."""
    return map_all(values, [has or not needs for has, needs in zip(mapped, wanted)], size)


def vectorize(
    graph: Graph, arguments: Sequence[Value], mapped: Sequence[bool], size: Extent
) -> tuple[list[Value], list[bool]]:
    """Emit a graph for arguments of which the `mapped` ones have an extra first axis. Also says which results do."""
    values = dict(zip(graph.inputs, arguments))
    batched = {value for value, flag in zip(graph.inputs, mapped) if flag}
    for operation in graph.pruned().operations:
        primitive = operation.primitive
        operands = [values.get(operand, operand) for operand in operation.operands]
        incoming = [operand in batched for operand in operation.operands]
        outgoing = [any(incoming)] * len(operation.results)
        with origin(operation):
            if not any(incoming):
                results = emit(primitive, *operands)
            elif isinstance(primitive, MapsSomeResults):
                results, outgoing = primitive.batch_some(operands, incoming, size)
            elif isinstance(primitive, Composite) and not primitive.overrides("batch"):
                body = decomposition(primitive, types_of(operation.operands))
                results, outgoing = vectorize(body, operands, incoming, size)
            else:
                results = primitive.batch(operands, incoming, size)
        values.update(zip(operation.results, results))
        batched.update(result for result, flag in zip(operation.results, outgoing) if flag)
    return [values.get(output, output) for output in graph.outputs], [output in batched for output in graph.outputs]


def one_row(type_: TensorType) -> TensorType:
    return select_axes(type_, range(1, len(type_.shape)))


def stacked(type_: TensorType, size: Extent) -> TensorType:
    return TensorType(type_.dtype, (size, *type_.shape))


def map_rows(
    function: Callable[[Sequence[Value]], Sequence[Value]], arguments: Sequence[Value], size: Extent
) -> list[Value]:
    """Apply a function of values to each row of its arguments, all of which have the first axis."""
    with Builder() as builder:
        graph = builder.finish(function(builder.add_inputs(one_row(argument.type) for argument in arguments)))
    mapped = [True] * len(arguments) + [False] * len(builder.captures)
    return map_all(*vectorize(graph, [*arguments, *builder.captures], mapped, size), size)
