"""Forward-mode differentiation."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._ir.builder import decomposition, emit, origin
from einloom._ir.graph import Graph
from einloom._ir.primitive import Composite, Tangents
from einloom._ir.value import Value, types_of
from einloom._ops.elementwise import stop_gradient
from einloom._storage.dtypes import FLOATS


def push_forward(
    graph: Graph, primals: Sequence[Value], tangents: Tangents, count: int | None = None
) -> tuple[list[Value], list[Value | None]]:
    """Emit a graph together with the derivative of its first `count` outputs. A tangent of None is zero.

    An operation that cannot affect that derivative is only replayed, so it does not need to have one.
    """
    graph, wanted = graph.pruned(), set(graph.outputs[:count])
    for operation in reversed(graph.operations):
        if operation.primitive is not stop_gradient and any(
            r in wanted and r.dtype in FLOATS for r in operation.results
        ):
            wanted.update(operation.operands)
    values, changes = dict(zip(graph.inputs, primals)), dict(zip(graph.inputs, tangents))
    for operation in graph.operations:
        primitive = operation.primitive
        operands = [values.get(operand, operand) for operand in operation.operands]
        incoming = [changes.get(operand) for operand in operation.operands]
        outgoing: Tangents = ()
        with origin(operation, operands):
            if all(tangent is None for tangent in incoming) or wanted.isdisjoint(operation.results):
                results = emit(primitive, *operands)
            elif isinstance(primitive, Composite) and not primitive.overrides("jvp"):
                results, outgoing = push_forward(decomposition(primitive, types_of(operands)), operands, incoming)
            else:
                results, outgoing = primitive.jvp(operands, incoming)
        values.update(zip(operation.results, results))
        changes.update(zip(operation.results, outgoing))
    return [values.get(output, output) for output in graph.outputs], [changes.get(output) for output in graph.outputs]
