"""A scan taken apart, so that a pass can change what goes in and out of its body."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from einloom._control.scan import Scan
from einloom._ir.builder import Builder, emit, origin
from einloom._ir.extents import lower_bound, upper_bound
from einloom._ir.graph import Graph, Operation, with_bodies
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.contraction import Contract
from einloom._ops.indexing import Gather
from einloom._ops.layers import Normalize
from einloom._ops.reducing import Reduce
from einloom._ops.softmax import Softmax

VIEWS = shapes.Broadcast | shapes.Reshape | shapes.Permute | shapes.Slice | shapes.Split
_ARITHMETIC = ew.Pointwise | Reduce | Contract | Gather | Normalize | Softmax
_PLACEMENTS = shapes.Concat | shapes.Pad | shapes.Iota | shapes.ExtentValue


class OpenScan:
    """Its dictionaries go from an input of the body to the value outside."""

    def __init__(self, scan: Scan, operands: Sequence[Value]) -> None:
        self._scan, self.length = scan, scan.length
        pairs, first_row = list(zip(scan.body.inputs, operands)), scan.carries + scan.wholes
        self.carries = dict(pairs[: scan.carries])
        self.wholes = dict(pairs[scan.carries : first_row])
        self.rows = dict(pairs[first_row:])
        self.operations = list(scan.body.operations)
        self.outputs = list(scan.body.outputs)

    def may_move(self, operation: Operation) -> bool:
        """Whether nothing could tell if it ran before the loop."""
        if isinstance(operation.primitive, ew.CheckIndex):
            return lower_bound(self.length) > 0 and not self._scan.body.has_effects
        return isinstance(operation.primitive, VIEWS | _PLACEMENTS | _ARITHMETIC)

    def computed_from(self, inputs: Iterable[Value], admits: Callable[[Operation], bool]) -> set[Value]:
        """These, and what the operations that may move make of them and of constants."""
        known = set(inputs)
        for operation in self.operations:
            has_operands = all(x in known or x.scope is None for x in operation.operands)
            if has_operands and self.may_move(operation) and admits(operation):
                known.update(operation.results)
        return known

    def graph_of(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
        return Graph(inputs, filter(self.may_move, self.operations), outputs).pruned()

    def remove_producers(self, values: Iterable[Value]) -> None:
        """For values that become inputs."""
        gone = set(values)
        self.operations = [operation for operation in self.operations if gone.isdisjoint(operation.results)]

    def emit(self) -> list[Value]:
        """A result for each of `outputs`. One that only repeats a row of an operand is that operand."""
        count = len(self.carries)
        stacked = list(dict.fromkeys(x for x in self.outputs[count:] if x not in self.rows))
        work = Graph((), self.operations, [*self.outputs[:count], *stacked]).pruned()
        used = work.uses()
        wholes, rows = ({x: outer for x, outer in own.items() if x in used} for own in (self.wholes, self.rows))
        inputs = self.carries | wholes | rows
        scan = replace(self._scan, body=Graph(inputs, work.operations, work.outputs), wholes=len(wholes))
        results = emit(scan, *inputs.values()) if work.outputs or work.has_effects else []
        stacks = self.rows | dict(zip(stacked, results[count:]))
        return [*results[:count], *[stacks[x] for x in self.outputs[count:]]]


ScanRewrite: TypeAlias = Callable[[OpenScan], Sequence[Value]]


def rewrite_scans(graph: Graph, rewrite: ScanRewrite) -> Graph:
    """Inner loops go first, so that what leaves them may leave the outer ones too."""
    if not any(isinstance(primitive, Scan) for primitive in graph.primitives()):
        return graph
    with Builder() as builder:
        values = dict(zip(graph.inputs, builder.add_inputs(types_of(graph.inputs))))
        for operation in graph.pruned().operations:
            operands = [values.get(operand, operand) for operand in operation.operands]
            with origin(operation):
                primitive = with_bodies(operation.primitive, lambda body: rewrite_scans(body, rewrite))
                if isinstance(primitive, Scan) and upper_bound(primitive.length) > 1:
                    results = rewrite(OpenScan(primitive, operands))
                else:
                    results = emit(primitive, *operands)
            values.update(zip(operation.results, results))
        return builder.finish(values.get(output, output) for output in graph.outputs).pruned()
