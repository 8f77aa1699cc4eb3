"""Graphs as text."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from itertools import count
from typing import Any

from einloom._ir.graph import Graph, Operation
from einloom._ir.value import Value


def format_graph(graph: Graph) -> str:
    return "\n".join(_Printer().graph(graph, "program"))


class _Printer:
    def __init__(self) -> None:
        self._labels: dict[Value, str] = {}
        self._numbers = count()

    def graph(self, graph: Graph, title: str) -> list[str]:
        lines = [f"{title}({self._define(graph.inputs)}):"]
        for operation in graph.operations:
            lines += ["  " + line for line in self._operation(operation)]
        return [*lines, f"  return {', '.join(map(self._use, graph.outputs))}"]

    def _operation(self, operation: Operation) -> list[str]:
        primitive: Any = operation.primitive
        arguments = [self._use(operand) for operand in operation.operands]
        results = self._define(operation.results)
        bodies: list[str] = []
        for field in dataclasses.fields(primitive) if dataclasses.is_dataclass(primitive) else ():
            parameter = getattr(primitive, field.name)
            if isinstance(parameter, Graph):
                bodies += ["  " + line for line in self.graph(parameter, field.name)]
            elif field.repr and parameter != field.default:
                arguments.append(f"{field.name}={parameter}")
        return [f"{results} = {operation.primitive.name}({', '.join(arguments)})", *bodies]

    def _define(self, values: Iterable[Value]) -> str:
        defined = {value: f"%{next(self._numbers)}" for value in values}
        self._labels.update(defined)
        return ", ".join(f"{label}: {value.type}" for value, label in defined.items())

    def _use(self, value: Value) -> str:
        if value.scope is not None:
            return self._labels.get(value, "<undefined>")
        return f"<constant {value.type}>" if value.shape else str(value.stored().read()[()])
