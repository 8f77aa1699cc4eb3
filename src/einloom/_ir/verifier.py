"""Checks that a graph is well formed, before anything trusts its shapes with raw pointers."""

from __future__ import annotations

from collections.abc import Iterable

from einloom._errors import Error, located
from einloom._ir.builder import result_types
from einloom._ir.graph import Graph
from einloom._ir.value import Value, types_of


class MalformedGraph(Error):
    """A pass produced an inconsistent graph. This is a fault in einloom, not in the program."""


def verify(graph: Graph) -> None:
    defined: set[Value] = set()
    _define(defined, graph.inputs)
    for operation in graph.operations:
        name = operation.primitive.name
        _use(defined, operation.operands, name)
        expected = result_types(operation.primitive, types_of(operation.operands))
        if [(t.dtype, t.shape) for t in expected] != [(v.dtype, v.shape) for v in operation.results]:
            message = f"{name} gives {list(expected)}, but its results are {types_of(operation.results)}"
            raise MalformedGraph(located(message, operation.location))
        for parameter in vars(operation.primitive).values():
            if isinstance(parameter, Graph):
                verify(parameter)
        _define(defined, operation.results)
    _use(defined, graph.outputs, "return")


def _define(defined: set[Value], values: Iterable[Value]) -> None:
    for value in values:
        if value in defined or value.scope is None:
            raise MalformedGraph(f"the value {value.type} is defined twice")
        if value.names is not None and not len(set(value.names)) == len(value.names) == value.rank:
            raise MalformedGraph(f"the names {value.names} do not fit the shape {value.shape}")
        defined.add(value)


def _use(defined: set[Value], values: Iterable[Value], user: str) -> None:
    for value in values:
        if value.scope is None:
            if value.stored().shape != value.shape:
                raise MalformedGraph(f"the constant {value.type} holds an array of shape {value.stored().shape}")
        elif value not in defined:
            raise MalformedGraph(f"{user} uses the value {value.type} before it is defined")
