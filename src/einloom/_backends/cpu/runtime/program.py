"""A graph compiled for the CPU: from stored arguments to stored results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, cast

from einloom._backends.cpu.runtime.packing import repack
from einloom._backends.cpu.runtime.pool import pool_of
from einloom._backends.cpu.runtime.program_cache import LayoutStates, PlannedProgram, ProgramCache, Situation
from einloom._backends.cpu.runtime.step_table import Sizing, StepTable
from einloom._backends.cpu.runtime.workspace import Workspace
from einloom._backends.cpu.target import host_target
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph
from einloom._ir.types import TensorType, bind_type
from einloom._ir.value import Value, types_of
from einloom._storage.allocation import allocate
from einloom._storage.dtypes import Array
from einloom._storage.layouts import Layout
from einloom._storage.quantised_storage import InBlocks
from einloom._storage.storage import HostBytes, Source, Storage, contiguous_copy, values_on_host

if TYPE_CHECKING:
    from einloom._backends.cpu.runtime.planner import Planner


class _Variant:
    """The program for one choice of layouts."""

    def __init__(self, planned: PlannedProgram, table: StepTable, traced: Graph) -> None:
        self.table, self.layouts = table, planned.layouts
        self.traced, self.output_types = traced, types_of(traced.outputs)
        self._results: tuple[Sizing | None, list[tuple[TensorType, int | None]]] = None, []
        self.idle: list[Workspace] = []  # one for each thread that has called it at the same time
        plan = planned.plan
        self.constants = [_on_host(buffer.constant.stored()) for buffer in plan.inputs if buffer.constant]
        self.constant_layouts = list(planned.layouts[len(plan.inputs) - len(self.constants) :])
        positions = {buffer: i for i, buffer in enumerate(plan.inputs)}
        self.reused = [positions.get(plan.homes.of(output)) for output in plan.outputs]
        # A donated argument may also hold intermediate results only.
        self.overwritten = sorted({positions[home] for home in map(plan.homes.of, plan.homes) if home in positions})

    def results_for(self, sizing: Sizing) -> list[tuple[TensorType, int | None]]:
        """The type of each, and the input whose memory it takes."""
        known, results = self._results
        if known is not sizing:
            results = [(bind_type(type_, sizing.binding), at) for type_, at in zip(self.output_types, self.reused)]
            self._results = sizing, results
        return results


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
        self.results = [self._result(*result) for result in variant.results_for(sizing)]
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
    """It has a variant for each way in which calls bring their arguments, from the cache or from the compiler."""

    def __init__(self, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int], threads: int) -> None:
        self._graph, self._symbols, self._donated = graph, symbols, donated
        self._target, self._pool = host_target(), pool_of(threads)
        self._cache = ProgramCache.of(graph, donated, self._target)
        self._planned: dict[Situation, PlannedProgram] = {}
        self._variants: dict[int, _Variant] = {}  # by the id of their plan, which they keep alive
        self._ready: dict[LayoutStates, _Variant] = {}  # to read such arguments as they are

    @cached_property
    def _planner(self) -> Planner:
        from einloom._backends.cpu.runtime.planner import Planner  # a cached program runs without the compiler

        return Planner(self._graph, self._donated, self._target)

    def arena_bytes(self, extents: tuple[int, ...]) -> int:
        """This compiles the variant that borrowed arrays get."""
        encodings = tuple(value.type._encoding for value in self._graph.inputs)
        return self._variant(Situation(encodings, (False,) * len(encodings))).table.sizing(extents).arena_bytes

    def prepare(self, arguments: Sequence[Source], extents: tuple[int, ...]) -> CpuCall:
        sources = list(arguments)
        for position in self._donated:
            sources[position] = _laid_out_once(sources[position])
        variant, held = self._arrange(sources)
        for position in variant.overwritten:
            source = sources[position]
            if not (isinstance(source, Storage) and source.exclusive):
                held[position] = HostBytes(contiguous_copy(held[position].array))
        return CpuCall(variant, held, extents)

    def _arrange(self, arguments: Sequence[Source]) -> tuple[_Variant, list[HostBytes]]:
        """Bring the arguments and the constants into layouts that the program can read."""
        held = [source.host_bytes() if isinstance(source, Storage) else _borrow(source) for source in arguments]
        states = tuple([data.state for data in held])  # the layout of blocks includes their encoding
        if (variant := self._ready.get(states)) is not None:
            if not variant.constants:
                return variant, held
            constants = [storage.host_bytes() for storage in variant.constants]
            if [data.layout for data in constants] == variant.constant_layouts:
                return variant, held + constants

        encodings = tuple([source.encoding if isinstance(source, Storage) else None for source in arguments])
        variant = self._variant(Situation(encodings, states))
        if all(layout or isinstance(state, bool) for layout, state in zip(variant.layouts, states)):
            once_packed = tuple([layout or state for layout, state in zip(variant.layouts, states)])
            self._ready[once_packed] = variant
        held += [storage.host_bytes() for storage in variant.constants]
        differing = [i for i, layout in enumerate(variant.layouts) if held[i].layout != layout]
        if unpacked := {i: layout for i in differing if (layout := variant.layouts[i]) is not None}:
            del held  # they would keep the originals alive
            arguments = [_on_host(x) if isinstance(x, Storage) else x for x in arguments]
            sources = [*arguments, *variant.constants]
            repack([(cast(Storage, sources[i]), layout) for i, layout in unpacked.items()], self._target, self._pool)
            return self._arrange(arguments)
        for i in differing:
            # Only for this call: another program needs the panels, and the two must not take turns repacking.
            held[i] = HostBytes(cast(Layout, held[i].layout).unpack(held[i].array))
        return variant, held

    def _variant(self, situation: Situation) -> _Variant:
        planned = self._planned.get(situation) or (self._cache.read(situation) if self._cache else None)
        if planned is None or not _suits_its_constants(planned):
            planned = self._planner.planned(situation)
            if self._cache:
                self._cache.write(situation, planned)
        self._planned[situation] = planned
        if (variant := self._variants.get(id(planned.plan))) is None:
            table = StepTable(planned.plan, self._target, self._pool, self._symbols)
            variant = self._variants[id(planned.plan)] = _Variant(planned, table, self._graph)
        return variant


def _suits_its_constants(planned: PlannedProgram) -> bool:
    """Not if another program has packed one of them in its own way."""
    inputs = zip(planned.plan.inputs, planned.layouts)
    now = [(buffer.constant.stored().host_bytes().state, layout) for buffer, layout in inputs if buffer.constant]
    return all(state in (before, layout) for (state, layout), before in zip(now, planned.constant_states))


def _on_host(storage: Storage) -> Storage:
    """Only the host's blocks can be repacked."""
    return storage.fetched() if isinstance(storage, InBlocks) else storage


def _laid_out_once(donated: Source) -> Source:
    """A view, such as `zeros`, would be copied to make it contiguous, and then again so that it can be overwritten."""
    if type(donated) is Storage and not donated.exclusive and not donated.backing().flags.c_contiguous:
        return Storage(contiguous_copy(donated.backing()), exclusive=True)
    return donated


def _borrow(array: Array) -> HostBytes:
    return HostBytes(array if array.flags.c_contiguous else contiguous_copy(array), owned=False)
