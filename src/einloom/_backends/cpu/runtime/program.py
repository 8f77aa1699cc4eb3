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

    __slots__ = ("_blocks", "results", "variant", "workspace")

    def __init__(self, variant: _Variant, workspace: Workspace, blocks: list[HostBytes], results: list[Value]) -> None:
        self.variant, self.workspace, self._blocks, self.results = variant, workspace, blocks, results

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
            self._variants[layouts] = _Variant(
                self._fused.graph, StepTable(plan, self._target, self._pool, self._symbols)
            )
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
        states = [False] * (len(self._fused.arguments))
        return (
            self._variant(self._layouts([*states, *self._gather(self._constants)[1]])).table.sizing(extents).arena_bytes
        )

    def _gather(self, sources: Sequence[Source]) -> tuple[list[HostBytes], tuple[Panels | bool, ...]]:
        blocks = [source.host_bytes() if isinstance(source, Storage) else _borrow(source) for source in sources]
        return blocks, tuple([block.state for block in blocks])

    def _arrange(self, sources: Sequence[Source]) -> tuple[_Variant, list[HostBytes]]:
        """Bring the arguments into layouts that the program can read."""
        blocks, states = self._gather(sources)
        if states not in self._choices:
            self._choices[states] = self._layouts(states), None
        layouts, variant = self._choices[states]
        if variant is not None:
            return variant, blocks
        variant = self._variant(layouts)
        if all(block.layout == layout for block, layout in zip(blocks, layouts)):
            self._choices[states] = layouts, variant
            return variant, blocks
        unpacked = [(s, layout) for s, state, layout in zip(sources, states, layouts) if layout and state != layout]
        if unpacked:
            del blocks  # they would keep the originals alive
            repack([(s, layout) for s, layout in unpacked if isinstance(s, Storage)], self._target, self._pool)
            return self._arrange(sources)
        for i, (block, layout) in enumerate(zip(blocks, layouts)):
            if block.layout is not None and layout is None:
                # Only for this call: another program needs the panels, and the two must not take turns repacking.
                blocks[i] = HostBytes(block.layout.unpack(block.array))
        return variant, blocks

    def prepare(self, arguments: Sequence[Source], extents: tuple[int, ...]) -> CpuCall:
        sources = [*arguments, *self._constants]
        variant, blocks = self._arrange(sources)
        sizing = variant.table.sizing(extents)
        for position in variant.overwritten:
            source = sources[position]
            if not (isinstance(source, Storage) and source.exclusive):
                blocks[position] = HostBytes(contiguous_copy(blocks[position].array))
        results = []
        for type_, reused in zip(self._result_types(sizing), variant.reused):
            shape: tuple[int, ...] = type_.shape  # type: ignore[assignment]
            if reused is None:
                block = HostBytes(allocate(shape, type_.dtype))
                blocks.append(block)
            else:
                block = blocks[reused]
                block = block if block.array.shape == shape else HostBytes(block.array.reshape(shape))
            results.append(Value(type_, None, Storage(block, True)))
        try:
            workspace = variant.idle.pop()
        except IndexError:
            workspace = Workspace(variant.table)
        workspace.prepare(sizing, [block.address for block in blocks])
        return CpuCall(variant, workspace, blocks, results)

    def _result_types(self, sizing: Sizing) -> list[TensorType]:
        known, types = self._bound_types
        if known is not sizing:
            types = [bind_type(type_, sizing.binding) for type_ in self._output_types]
            self._bound_types = sizing, types
        return types


def _borrow(array: Array) -> HostBytes:
    return HostBytes(array if array.flags.c_contiguous else contiguous_copy(array), owned=False)
