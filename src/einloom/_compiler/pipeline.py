"""The whole way from a graph to a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from einloom._compiler.chunked_loss import chunk_losses
from einloom._compiler.lowering.access import Buffer, whole
from einloom._compiler.lowering.dataflow import Copy, Node, Repeat, dataflow
from einloom._compiler.lowering.fusion import Group, fuse
from einloom._compiler.lowering.layouts import LayoutChooser
from einloom._compiler.lowering.legalize import has_kernel, legalize
from einloom._compiler.lowering.memory import Homes, assign_slots, form_stages, share_memory
from einloom._compiler.lowering.steps import Layouts, Loop, Step, describe
from einloom._ir.extents import Extent
from einloom._ir.graph import Graph
from einloom._ir.verifier import verify
from einloom._passes.simplify import simplify
from einloom._storage.dtypes import DType
from einloom._storage.layouts import Panels


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    inputs: list[Buffer]  # the program's, then its constants
    outputs: list[Buffer]
    homes: Homes
    slots: dict[Buffer, int]
    slot_sizes: list[set[Extent]]


def for_kernels(graph: Graph) -> Graph:
    """The graph in terms of operations that kernels can be made of."""
    return simplify(chunk_losses(graph), has_kernel, legalize)


class Lowered:
    """Such a graph, fused into kernels. Plans for different layouts of its inputs all start from here."""

    def __init__(self, graph: Graph, panel_width: Callable[[DType], int] | None) -> None:
        """Without a `panel_width`, products are left to a BLAS library."""
        self.graph = graph
        verify(self.graph)
        self._region = dataflow(self.graph, for_blas=panel_width is None)
        self._groups = fuse(self._region)
        self._panel_width = panel_width or (lambda _: 1)
        self.layouts = LayoutChooser(self._groups, self._panel_width)
        self.constants = self.layouts.constants()
        self.inputs = self._region.inputs + self.constants

    def plan(self, layouts: Sequence[Panels | None], donated: Sequence[int]) -> Plan:
        packed = {buffer: layout for buffer, layout in zip(self.inputs, layouts) if layout is not None}
        homes, outputs = Homes(), self._region.outputs
        steps = _steps(self._groups, Layouts(packed, self._panel_width), homes)
        steps = share_memory(steps, outputs, dict.fromkeys(self.inputs[i] for i in donated), homes)
        form_stages(steps, homes)
        slots, sizes = assign_slots(steps, homes, {*self.inputs, *map(homes.of, outputs)})
        return Plan(steps, self.inputs, outputs, homes, slots, sizes)


def _steps(groups: Sequence[Group], layouts: Layouts, homes: Homes) -> list[Step]:
    return [
        _loop(loop, group, layouts, homes)
        if isinstance(loop := group.nodes[0].primitive, Repeat)
        else describe(group, layouts)
        for group in groups
    ]


def _loop(loop: Repeat, group: Group, layouts: Layouts, homes: Homes) -> Step:
    state, successors = loop.body.inputs, dict(zip(loop.body.outputs, loop.body.inputs))
    steps = share_memory(_steps(group.body, layouts, homes), loop.body.outputs, dict.fromkeys(state), homes, successors)
    for new, old in successors.items():
        if homes.of(new) is not old and new.size != 0:
            copy = Node(Copy(), [whole(new, (new.size,))], [whole(old, (old.size,))])
            steps.append(describe(Group([copy], (new.size,), stored={old}), layouts))
    used = list(dict.fromkeys(read.source for read in group.nodes[0].reads if isinstance(read.source, Buffer)))
    return Step(Loop(loop.count, steps), used, set(used), state)
