"""Takes a graph through the compiler's stages, for each way in which calls bring its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._backends.cpu.runtime.program_cache import Layouts, LayoutStates, PlannedProgram, Situation
from einloom._backends.cpu.target import Target
from einloom._compiler import pipeline
from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.legalize import has_cpu_kernel
from einloom._compiler.lowering.plan import Fused
from einloom._compiler.lowering.step_plan import StepPlan, in_order
from einloom._compiler.lowering.steps import HostCall, Loop
from einloom._control.tiny_branches import without_tiny_branches
from einloom._ir.graph import Graph
from einloom._storage.block_panels import BlockPanels
from einloom._storage.encoding import Encodings
from einloom._storage.layouts import Layout, Panels


def optimised(graph: Graph) -> Graph:
    return pipeline.optimise(without_tiny_branches(graph), has_cpu_kernel)


class Planner:
    def __init__(self, graph: Graph, donated: Sequence[int], target: Target) -> None:
        self._graph = optimised(graph)
        self._donated, self._target = donated, target
        self._fusions: dict[Encodings, Fused] = {}
        self._plans: dict[tuple[Encodings, Layouts], StepPlan] = {}

    def planned(self, situation: Situation) -> PlannedProgram:
        encodings = situation.encodings
        if (fused := self._fusions.get(encodings)) is None:
            fused = self._fusions[encodings] = pipeline.fuse(self._graph, self._target.panel_width, encodings)
        constant_states = tuple(x.constant.stored().host_bytes().state for x in fused.constants if x.constant)
        donated = [position for position in self._donated if encodings[position] is None]
        layouts = self._layouts(fused, situation.states + constant_states, donated)
        if (plan := self._plans.get((encodings, layouts))) is None:
            in_panels = [layout if isinstance(layout, Panels) else None for layout in layouts]
            plan = self._plans[encodings, layouts] = pipeline.plan(fused, in_panels, donated)
            _share_equal_kernels(plan)
        return PlannedProgram(plan, layouts, constant_states)

    def _layouts(self, fused: Fused, states: LayoutStates, donated: Sequence[int]) -> Layouts:
        layouts = [self._layout(fused, buffer, state) for buffer, state in zip(fused.inputs, states)]
        for position in donated:
            layouts[position] = None
        return tuple(layouts)

    def _layout(self, fused: Fused, buffer: Buffer, state: Layout | bool) -> Layout | None:
        if isinstance(state, BlockPanels):
            return state._replace(width=self._target.block_panel_width) if buffer.blocks else None
        return fused.layouts.choose(buffer, None if isinstance(state, bool) else state, state is True)


def _share_equal_kernels(plan: StepPlan) -> None:
    """So that each is stored, read and loaded once, however many layers run it."""
    kernels: dict[object, object] = {}
    for step in in_order(plan.steps):
        if not isinstance(step.work, Loop | HostCall):
            step.work = kernels.setdefault(step.work, step.work)  # type: ignore[assignment]
