"""A weight that a loop multiplies by is put into panels once, before the loop, unless it is stored in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.fusion import Group
from einloom._compiler.lowering.kernels import PackKernel
from einloom._compiler.lowering.layouts import Packing, has_few_rows, in_panels, natural_panels
from einloom._compiler.lowering.nodes import Node, Product, Repeat
from einloom._compiler.lowering.steps import Step
from einloom._ir.extents import largest_size, upper_bound
from einloom._storage.layouts import Panels

_FEWEST_ITERATIONS = 4


class LoopWeights:
    """`body` is the loop's own, but reads the copies that `steps` make. `packing` knows those too."""

    def __init__(self, loop: Group, packing: Packing) -> None:
        (node,) = loop.nodes
        assert isinstance(node.primitive, Repeat)
        self._given, self._copies = packing, dict[tuple[Buffer, Panels], Buffer]()
        self._unchanging = {read.source for read in node.reads} - {write.source for write in node.writes}
        is_long = node.primitive.count is None or upper_bound(node.primitive.count) >= _FEWEST_ITERATIONS
        self.body = self._reading_copies(loop.body) if is_long and packing.for_cpu else loop.body

    @property
    def copies(self) -> list[Buffer]:
        return list(self._copies.values())

    @property
    def steps(self) -> list[Step]:
        return [
            Step(PackKernel(weight.dtype, layout), [weight, copy], {weight}, [copy])
            for (weight, layout), copy in self._copies.items()
        ]

    @property
    def packing(self) -> Packing:
        layouts = {copy: layout for (_, layout), copy in self._copies.items()}
        return self._given._replace(packed={**self._given.packed, **layouts})

    def _reading_copies(self, groups: Sequence[Group]) -> list[Group]:
        return [
            replace(group, nodes=list(map(self._reading_copy, group.nodes)), body=self._reading_copies(group.body))
            for group in groups
        ]

    def _reading_copy(self, node: Node) -> Node:
        if not isinstance(node.primitive, Product) or not has_few_rows(node):
            return node
        left, right, *others = node.reads
        weight, panel_width = right.buffer, self._given.panel_width
        if weight not in self._unchanging or weight in self._given.packed or weight.blocks:
            return node
        layout = natural_panels(node, panel_width)
        is_mostly_read = 4 * largest_size(right.shape[-2:]) >= upper_bound(weight.size)
        if layout is None or not is_mostly_read or in_panels(node, 1, layout, panel_width) is None:
            return node
        copy = self._copies.setdefault((weight, layout), Buffer(weight.dtype, math.prod(layout.shape)))
        return Node(node.primitive, [left, right._replace(source=copy), *others], node.writes)
