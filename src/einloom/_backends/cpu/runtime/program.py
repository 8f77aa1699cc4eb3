"""A graph compiled for the CPU: from stored arguments to stored results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from einloom._backends.cpu.runtime.packing import repack
from einloom._backends.cpu.runtime.pool import pool_of
from einloom._backends.cpu.runtime.step_table import Sizing, StepTable
from einloom._backends.cpu.runtime.workspace import Workspace
from einloom._backends.cpu.target import host_target
from einloom._compiler import pipeline
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph
from einloom._ir.types import TensorType, bind_type
from einloom._ir.value import Value, types_of
from einloom._storage.allocation import allocate
from einloom._storage.dtypes import Array
from einloom._storage.layouts import Panels
from einloom._storage.storage import HostBytes, Source, Storage, contiguous_copy

Layouts: TypeAlias = tuple[Panels | None, ...]


class _Variant:
    """The program for one choice of layouts."""

    def __init__(self, graph: Graph, table: StepTable) -> None:
        self.graph, self.table = graph, table
        self.idle: list[Workspace] = []  # one for each thread that has called it at the same time
        plan = table.plan
        positions = {buffer: i for i, buffer in enumerate(plan.inputs)}
        self.reused = [positions.get(plan.homes.of(output)) for output in plan.outputs]
        # A donated argument may also hold intermediate results only.
        self.overwritten = sorted({positions[home] for home in map(plan.homes.of, plan.homes) if home in positions})


class CpuCall:
    """Everything that a run touches, held for as long as it may run. Each run overwrites the results."""

    __slots__ = ("_held", "results", "variant", "workspace")

    def __init__(self, variant: _Variant, workspace: Workspace, held: list[HostBytes], results: list[Value]) -> None:
        self.variant, self.workspace, self._held, self.results = variant, workspace, held, results

    def run(self) -> None:
        self.workspace.run(self)

    def __del__(self) -> None:
        self.variant.idle.append(self.workspace)


class CpuProgram:
    def __init__(self, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int], threads: int) -> None:
        self._target, self._pool = host_target(), pool_of(threads)
        self._fused = pipeline.fuse(pipeline.optimise(graph), self._target.panel_width)
        self._symbols, self._donated = symbols, donated
        self._output_types = types_of(graph.outputs)
        self._constants = [buffer.constant.stored() for buffer in self._fused.constants if buffer.constant]
        self._choices: dict[tuple[Panels | bool, ...], tuple[Layouts, _Variant | None]] = {}
        self._variants: dict[Layouts, _Variant] = {}
        self._bound_types: tuple[Sizing | None, list[TensorType]] = None, []

    def _variant(self, layouts: Layouts) -> _Variant:
        if layouts not in self._variants:
            plan = pipeline.plan(self._fused, layouts, self._donated)
            table = StepTable(plan, self._target, self._pool, self._symbols)
            self._variants[layouts] = _Variant(self._fused.graph, table)
        return self._variants[layouts]

    def _layouts(self, states: Sequence[Panels | bool]) -> Layouts:
        """A state is the layout that an argument has, or else whether it may be given one."""
        layouts = [
            self._fused.layouts.choose(buffer, None if isinstance(state, bool) else state, state is True)
            for buffer, state in zip(self._fused.inputs, states)
        ]
        for position in self._donated:
            layouts[position] = None
        return tuple(layouts)

    def arena_bytes(self, extents: tuple[int, ...]) -> int:
        """This compiles the variant that borrowed arrays get."""
        of_arguments = [False] * len(self._fused.arguments)
        _, of_constants = self._gather(self._constants)
        variant = self._variant(self._layouts([*of_arguments, *of_constants]))
        return variant.table.sizing(extents).arena_bytes

    def _gather(self, sources: Sequence[Source]) -> tuple[list[HostBytes], tuple[Panels | bool, ...]]:
        held = [source.host_bytes() if isinstance(source, Storage) else _borrow(source) for source in sources]
        return held, tuple([data.state for data in held])

    def _arrange(self, sources: Sequence[Source]) -> tuple[_Variant, list[HostBytes]]:
        """Bring the arguments into layouts that the program can read."""
        held, states = self._gather(sources)
        if states not in self._choices:
            self._choices[states] = self._layouts(states), None
        layouts, variant = self._choices[states]
        if variant is not None:
            return variant, held
        variant = self._variant(layouts)
        if all(data.layout == layout for data, layout in zip(held, layouts)):
            self._choices[states] = layouts, variant
            return variant, held
        unpacked = [(s, layout) for s, state, layout in zip(sources, states, layouts) if layout and state != layout]
        if unpacked:
            del held  # they would keep the originals alive
            repack([(s, layout) for s, layout in unpacked if isinstance(s, Storage)], self._target, self._pool)
            return self._arrange(sources)
        for i, (data, layout) in enumerate(zip(held, layouts)):
            if data.layout is not None and layout is None:
                # Only for this call: another program needs the panels, and the two must not take turns repacking.
                held[i] = HostBytes(data.layout.unpack(data.array))
        return variant, held

    def prepare(self, arguments: Sequence[Source], extents: tuple[int, ...]) -> CpuCall:
        sources = [*arguments, *self._constants]
        variant, held = self._arrange(sources)
        sizing = variant.table.sizing(extents)
        for position in variant.overwritten:
            source = sources[position]
            if not (isinstance(source, Storage) and source.exclusive):
                held[position] = HostBytes(contiguous_copy(held[position].array))
        results = []
        for type_, reused in zip(self._result_types(sizing), variant.reused):
            shape: tuple[int, ...] = type_.shape  # type: ignore[assignment]
            if reused is None:
                data = HostBytes(allocate(shape, type_.dtype))
                held.append(data)
            else:
                data = held[reused]
                data = data if data.array.shape == shape else HostBytes(data.array.reshape(shape))
            results.append(Value(type_, None, Storage(data, True)))
        try:
            workspace = variant.idle.pop()
        except IndexError:
            workspace = Workspace(variant.table)
        workspace.prepare(sizing, [data.address for data in held])
        return CpuCall(variant, workspace, held, results)

    def _result_types(self, sizing: Sizing) -> list[TensorType]:
        known, types = self._bound_types
        if known is not sizing:
            types = [bind_type(type_, sizing.binding) for type_ in self._output_types]
            self._bound_types = sizing, types
        return types


def _borrow(array: Array) -> HostBytes:
    return HostBytes(array if array.flags.c_contiguous else contiguous_copy(array), owned=False)
