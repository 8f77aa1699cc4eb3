"""A graph compiled for the CPU: from stored arguments to stored results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from einloom._backends.cpu.runtime.packing import repack
from einloom._backends.cpu.runtime.pool import Pool, pool_of
from einloom._backends.cpu.runtime.step_table import Sizing, StepTable
from einloom._backends.cpu.runtime.workspace import Workspace
from einloom._backends.cpu.target import Target, host_target
from einloom._compiler import pipeline
from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.legalize import has_cpu_kernel
from einloom._compiler.lowering.plan import Fused
from einloom._control.tiny_branches import without_tiny_branches
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph
from einloom._ir.types import TensorType, bind_type
from einloom._ir.value import Value, types_of
from einloom._storage.allocation import allocate
from einloom._storage.block_panels import BlockPanels
from einloom._storage.dtypes import Array
from einloom._storage.encoding import Encodings
from einloom._storage.layouts import Layout, Panels
from einloom._storage.quantised_storage import InBlocks
from einloom._storage.storage import HostBytes, Source, Storage, contiguous_copy, values_on_host

Layouts: TypeAlias = tuple[Layout | None, ...]


class _Variant:
    """The program for one choice of layouts."""

    def __init__(self, graph: Graph, table: StepTable, output_types: list[TensorType]) -> None:
        self.graph, self.table, self.output_types = graph, table, output_types
        self._bound_types: tuple[Sizing | None, list[TensorType]] = None, []
        self.idle: list[Workspace] = []  # one for each thread that has called it at the same time
        plan = table.plan
        positions = {buffer: i for i, buffer in enumerate(plan.inputs)}
        self.reused = [positions.get(plan.homes.of(output)) for output in plan.outputs]
        # A donated argument may also hold intermediate results only.
        self.overwritten = sorted({positions[home] for home in map(plan.homes.of, plan.homes) if home in positions})

    def result_types(self, sizing: Sizing) -> list[TensorType]:
        known, types = self._bound_types
        if known is not sizing:
            types = [bind_type(type_, sizing.binding) for type_ in self.output_types]
            self._bound_types = sizing, types
        return types


class CpuCall:
    """Everything that a run touches, held for as long as it may run. Each run overwrites the results."""

    __slots__ = ("_held", "results", "variant", "workspace")

    def __init__(self, variant: _Variant, inputs: list[HostBytes], extents: tuple[int, ...]) -> None:
        self.variant, self._held = variant, inputs
        try:
            self.workspace = variant.idle.pop()
        except IndexError:
            self.workspace = Workspace(variant.table)
        sizing = variant.table.sizing(extents)
        self.results = list(map(self._result, variant.result_types(sizing), variant.reused))
        self.workspace.prepare(sizing, [data.address for data in self._held])

    def run(self) -> None:
        self.workspace.run(self)

    def rebind(self, leading: Sequence[Source], extents: tuple[int, ...]) -> None:
        variant, sizing = self.variant, self.variant.table.sizing(extents)
        arrays = map(values_on_host, leading)
        self._held = [*map(_borrow, arrays), *self._held[len(leading) : len(variant.table.plan.inputs)]]
        self.results = [
            self._result(bind_type(type_, sizing.binding), None) if reused is None else earlier
            for earlier, type_, reused in zip(self.results, variant.output_types, variant.reused)
        ]
        self.workspace.prepare(sizing, [data.address for data in self._held])

    def _result(self, type_: TensorType, reused: int | None) -> Value:
        """In new memory, which the call then holds too, or in that of the input at `reused`."""
        shape: tuple[int, ...] = type_.shape  # type: ignore[assignment]
        if reused is None:
            data = HostBytes(allocate(shape, type_.dtype))
            self._held.append(data)
        else:
            data = self._held[reused]
            data = data if data.array.shape == shape else HostBytes(data.array.reshape(shape))
        return Value(type_, None, Storage(data, True))

    def __del__(self) -> None:
        self.variant.idle.append(self.workspace)


class CpuProgram:
    """It is fused for the encodings that its arguments really have, which a shard's part or a spec need not share."""

    def __init__(self, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int], threads: int) -> None:
        self._target, self._pool = host_target(), pool_of(threads)
        self._graph = pipeline.optimise(without_tiny_branches(graph), has_cpu_kernel)
        self._output_types = types_of(graph.outputs)
        self._symbols, self._donated = symbols, donated
        self._fusions: dict[Encodings, _Fusion] = {}

    def _fusion(self, encodings: Encodings) -> _Fusion:
        if (fusion := self._fusions.get(encodings)) is None:
            fused = pipeline.fuse(self._graph, self._target.panel_width, encodings)
            donated = [position for position in self._donated if encodings[position] is None]
            fusion = _Fusion(fused, self._output_types, self._symbols, donated, self._target, self._pool)
            self._fusions[encodings] = fusion
        return fusion

    def arena_bytes(self, extents: tuple[int, ...]) -> int:
        return self._fusion(tuple(value.type._encoding for value in self._graph.inputs)).arena_bytes(extents)

    def prepare(self, arguments: Sequence[Source], extents: tuple[int, ...]) -> CpuCall:
        encodings = tuple([source.encoding if isinstance(source, Storage) else None for source in arguments])
        return self._fusion(encodings).prepare(arguments, extents)


class _Fusion:
    """The program for one encoding of each argument."""

    def __init__(
        self,
        fused: Fused,
        output_types: list[TensorType],
        symbols: Sequence[Symbol],
        donated: Sequence[int],
        target: Target,
        pool: Pool,
    ) -> None:
        self._fused, self._output_types, self._symbols, self._donated = fused, output_types, symbols, donated
        self._target, self._pool = target, pool
        self._constants = [buffer.constant.stored() for buffer in self._fused.constants if buffer.constant]
        self._choices: dict[tuple[Layout | bool, ...], tuple[Layouts, _Variant | None]] = {}
        self._variants: dict[Layouts, _Variant] = {}

    def _variant(self, layouts: Layouts) -> _Variant:
        if layouts not in self._variants:
            in_panels = [layout if isinstance(layout, Panels) else None for layout in layouts]
            plan = pipeline.plan(self._fused, in_panels, self._donated)
            table = StepTable(plan, self._target, self._pool, self._symbols)
            self._variants[layouts] = _Variant(self._fused.graph, table, self._output_types)
        return self._variants[layouts]

    def _layouts(self, states: Sequence[Layout | bool]) -> Layouts:
        """A state is the layout that an argument has, or else whether it may be given one."""
        layouts = list(map(self._layout, self._fused.inputs, states))
        for position in self._donated:
            layouts[position] = None
        return tuple(layouts)

    def _layout(self, buffer: Buffer, state: Layout | bool) -> Layout | None:
        if isinstance(state, BlockPanels):
            return state._replace(width=self._target.block_panel_width) if buffer.blocks else None
        return self._fused.layouts.choose(buffer, None if isinstance(state, bool) else state, state is True)

    def arena_bytes(self, extents: tuple[int, ...]) -> int:
        """This compiles the variant that borrowed arrays get."""
        of_arguments = [False] * len(self._fused.arguments)
        _, of_constants = self._gather(self._constants)
        variant = self._variant(self._layouts([*of_arguments, *of_constants]))
        return variant.table.sizing(extents).arena_bytes

    def _gather(self, sources: Sequence[Source]) -> tuple[list[HostBytes], tuple[Layout | bool, ...]]:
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
        sources = [s.fetched() if isinstance(s, InBlocks) else s for s in sources]  # only the host's can be repacked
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
        for position in self._donated:
            sources[position] = _laid_out_once(sources[position])
        variant, held = self._arrange(sources)
        for position in variant.overwritten:
            source = sources[position]
            if not (isinstance(source, Storage) and source.exclusive):
                held[position] = HostBytes(contiguous_copy(held[position].array))
        return CpuCall(variant, held, extents)


def _laid_out_once(donated: Source) -> Source:
    """A view, such as `zeros`, would be copied to make it contiguous, and then again so that it can be overwritten."""
    if type(donated) is Storage and not donated.exclusive and not donated.backing().flags.c_contiguous:
        return Storage(contiguous_copy(donated.backing()), exclusive=True)
    return donated


def _borrow(array: Array) -> HostBytes:
    return HostBytes(array if array.flags.c_contiguous else contiguous_copy(array), owned=False)
