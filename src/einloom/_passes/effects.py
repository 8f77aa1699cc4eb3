"""Graphs with effects, such as prints."""

from __future__ import annotations

from collections.abc import Set

from einloom._ir.graph import Graph, Operation, with_bodies
from einloom._ir.value import Value, scalar
from einloom._storage.dtypes import BOOL


def silenced(graph: Graph, readers_of: Set[Value] | None = None) -> Graph:
    """The graph without its effects, for running it again. With `readers_of`, only such operations lose them."""
    if not graph.has_effects:
        return graph
    kept = []
    for operation in graph.operations:
        if not operation.has_effects or (readers_of is not None and readers_of.isdisjoint(operation.operands)):
            kept.append(operation)
            continue
        primitive = operation.primitive
        quiet = primitive.without_effect() if primitive.is_effect else with_bodies(primitive, silenced)
        if quiet is not None:
            kept.append(Operation(quiet, operation.operands, operation.results, operation.location))
    return Graph(graph.inputs, kept, graph.outputs).pruned()


def with_a_result(body: Graph) -> Graph:
    """A body that is only there for its effects gets an output, so that passes can rely on every operation's first."""
    return body if body.outputs else Graph(body.inputs, body.operations, [scalar(False, BOOL)])
