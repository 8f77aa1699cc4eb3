"""Which axes are the ones to split: those with a sharded name, and all that operations tie to them.

So a weight that stores its heads merged is split by heads, and so are its gradient and its optimiser's state.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import TypeAlias

from einloom._control.cond import Cond
from einloom._control.recompute import Call
from einloom._control.scan import Scan
from einloom._control.while_loop import While
from einloom._ir.builder import decomposition
from einloom._ir.extents import static_shape
from einloom._ir.graph import Graph, Operation
from einloom._ir.primitive import Composite
from einloom._ir.sharding import Sharding
from einloom._ir.types import TensorType
from einloom._ir.value import Value, types_of
from einloom._ops.contraction import Contract
from einloom._ops.grouped import GroupedContract
from einloom._storage.layouts import Cut

_ValueAxis: TypeAlias = tuple[Value, int]


class SplitAxes:
    def __init__(self, graph: Graph, sharding: Sharding) -> None:
        self._sharding = sharding
        self._parents: dict[_ValueAxis, _ValueAxis] = {}
        self._values: set[Value] = set()
        self._granules: dict[_ValueAxis, int] = {}  # that keep blocks, and the runs that products round, whole
        self.bodies: dict[Operation, Graph] = {}  # for operations that are split through what they are made of
        self._tie_graph(graph)
        self.names = {name for value in self._values for name in value.names or ()}

        # Tied axes may differ in extent, as [heads, dim] and [heads * dim] do. They are cut between common units.
        self._units: dict[_ValueAxis, int] = {}
        sharded, dynamic = set(), set()
        for value in self._values:
            for axis, extent in enumerate(value.shape):
                root, name = self._root((value, axis)), value.names[axis] if value.names else ""
                if not isinstance(extent, int):
                    dynamic.add(root)
                    continue
                granule = math.lcm(sharding.granules.get(name, 1), self._granules.get((value, axis), 1))
                self._units[root] = math.gcd(self._units.get(root, 0), extent // math.gcd(extent, granule))
                if name in sharding.granules:
                    sharded.add(root)
        self._units = {root: self._units[root] for root in sharded - dynamic}

    def cut_along(self, value: Value, axis: int) -> Cut | None:
        units, extent = self._units.get(self._root((value, axis))), value.shape[axis]
        return Cut(axis, self._sharding.sizes(extent, units)) if units and isinstance(extent, int) else None

    def cut(self, value: Value) -> Cut | None:
        """How the value is split where it enters or leaves a program: along the first axis that is to be."""
        return next(filter(None, (self.cut_along(value, axis) for axis in range(value.rank))), None)

    def _root(self, axis: _ValueAxis) -> _ValueAxis:
        while (parent := self._parents.get(axis)) is not None:
            self._parents[axis] = self._parents.get(parent, parent)  # halves the path
            axis = self._parents[axis]
        return axis

    def _tie(self, a: _ValueAxis, b: _ValueAxis) -> None:
        a, b = self._root(a), self._root(b)
        if a != b:
            self._parents[a] = b

    def _tie_values(self, outer: Iterable[Value], inner: Iterable[Value]) -> None:
        """From the last axis backwards, since a loop's body sees one row of some."""
        for a, b in zip(outer, inner):
            for axis in range(b.rank):
                self._tie((a, a.rank - b.rank + axis), (b, axis))

    def _tie_graph(self, graph: Graph) -> None:
        self._values.update(graph.inputs, graph.outputs)
        for operation in graph.operations:
            primitive, operands, results = operation.primitive, operation.operands, operation.results
            self._values.update(operands, results)
            self._note_granules(operation)
            if labels := primitive.labels(*types_of(operands)):
                first: dict[Hashable, _ValueAxis] = {}
                for value, own in zip((*operands, *results), (*labels.operands, *labels.results)):
                    for axis, label in enumerate(own):
                        if label is not None:
                            self._tie((value, axis), first.setdefault(label, (value, axis)))
            elif isinstance(primitive, Cond):
                for branch in primitive.branches:
                    self._tie_graph(branch)
                    self._tie_values((*operands[1:], *results), (*branch.inputs, *branch.outputs))
            elif isinstance(primitive, Composite | Scan | While):
                body = self.bodies[operation] = _body(primitive, types_of(operands)).pruned()
                self._tie_graph(body)
                self._tie_values((*operands, *results), (*body.inputs, *body.outputs))
                if isinstance(primitive, Scan | While):
                    self._tie_values(operands[: primitive.carries], results)

    def _note_granules(self, operation: Operation) -> None:
        found: list[tuple[_ValueAxis, int]] = []
        for operand in operation.operands:
            if (encoding := operand.type._encoding) and (shape := static_shape(operand.shape)):
                found.append(((operand, encoding.axes[0]), encoding.granule(shape)))
        if isinstance(operation.primitive, Contract | GroupedContract):
            left = operation.operands[0]
            found += [((left, axis), granule) for axis, granule in operation.primitive.granules(left.type).items()]
        for axis, granule in found:
            self._granules[axis] = math.lcm(self._granules.get(axis, 1), granule)


def _body(primitive: Composite | Scan | While, operands: list[TensorType]) -> Graph:
    return primitive.body if isinstance(primitive, Call | Scan | While) else decomposition(primitive, operands)
