"""Cutting a graph into sections where it needs what an accelerator cannot do: Python, MPI, control or a dtype."""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from einloom._backends.links import LinkEnd
from einloom._backends.residency import AcceleratorMemory, Allocation
from einloom._control.cond import Cond
from einloom._control.scan import Scan
from einloom._control.while_loop import While
from einloom._errors import Error, warn
from einloom._ir.extents import Symbol, static_shape
from einloom._ir.graph import Graph, Operation
from einloom._ir.primitive import KeepsBlocks
from einloom._ir.value import Value
from einloom._ops.transfers import Transfer
from einloom._storage.dtypes import DType
from einloom._storage.encoding import Encoding, Encodings
from einloom._storage.storage import Source, Storage


class Outcome(NamedTuple):
    outputs: list[Allocation]
    failure: Error | None  # an index was out of range, and the outputs are meaningless


# Takes the inputs, and the positions of those that it may use up. A later run may overwrite an earlier one's outputs.
Runner = Callable[[Sequence[Allocation], Collection[int]], Outcome]


class CompiledSection(Protocol):
    def runner(self, extents: tuple[int, ...]) -> Runner: ...

    def arena_bytes(self, extents: tuple[int, ...]) -> int: ...


class SectionCompiler(AcceleratorMemory):
    """What an accelerator can run in its own memory."""

    lacking: frozenset[DType] = frozenset()  # dtypes that it holds, but cannot compute in
    replays: bool  # as a `Device` says

    def __init__(self) -> None:
        super().__init__()
        self.warned: set[DType] = set()

    @property
    def link_end(self) -> LinkEnd | None:
        """If its collectives need not pass through the host."""
        return None

    @abstractmethod
    def optimise(self, graph: Graph) -> Graph:
        """The pipeline's stage of that name, for the composites that the back end has kernels for."""

    @abstractmethod
    def runs(self, operation: Operation) -> bool:
        """False leaves a scan to Python, and any other operation to the host. Python always drives other control."""

    @abstractmethod
    def compile_section(
        self, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int], once: bool, encodings: Encodings
    ) -> CompiledSection:
        """For a graph that it runs whole. `once` says that other shapes are likelier to follow than the same again.

        An input with one of `encodings` comes from `upload_blocks`, has a static shape, and is never donated.
        Outputs are never in blocks.
        """


class SectionVariants:
    """A section, compiled for the encodings that calls bring, which a shard's part or a spec need not share."""

    def __init__(
        self, device: SectionCompiler, graph: Graph, symbols: Sequence[Symbol], spendable: Sequence[int], once: bool
    ) -> None:
        self._device, self._graph, self._symbols, self._spendable, self._once = device, graph, symbols, spendable, once
        self._is_static = [static_shape(value.shape) is not None for value in graph.inputs]
        self._compiled: dict[Encodings, CompiledSection] = {}

    def encodings(self, sources: Iterable[Source]) -> Encodings:
        """In which it reads these inputs."""
        return self._readable(source.encoding if isinstance(source, Storage) else None for source in sources)

    def _readable(self, encodings: Iterable[Encoding | None]) -> Encodings:
        held = self._device.held_encoding
        return tuple([held(own) if own and is_static else None for own, is_static in zip(encodings, self._is_static)])

    def compiled_for(self, encodings: Encodings) -> CompiledSection:
        if (compiled := self._compiled.get(encodings)) is None:
            donated = [position for position in self._spendable if encodings[position] is None]
            compiled = self._device.compile_section(self._graph, self._symbols, donated, self._once, encodings)
            self._compiled[encodings] = compiled
        return compiled

    def arena_bytes(self, extents: tuple[int, ...]) -> int:
        expected = self._readable(value.type._encoding for value in self._graph.inputs)
        return self.compiled_for(expected).arena_bytes(extents)


class Site(IntEnum):
    """In the order in which sections take turns."""

    HOST = 0
    LOOP = 1  # one loop or branch, whose bodies Python starts, or one transfer that may stay on the device
    DEVICE = 2


class Section(NamedTuple):
    site: Site
    graph: Graph  # its inputs and outputs are values of the whole graph
    dying: list[int]  # positions of the inputs that no later section reads


def cut_into_sections(graph: Graph, device: SectionCompiler) -> list[Section]:
    """As few as the dependences allow. The last one runs on the device, and gives all of the graph's outputs."""
    turns: dict[int, list[Operation]] = defaultdict(list)
    ready = dict.fromkeys(graph.inputs, 0)
    from_arguments = graph.dependents(graph.inputs)
    # An effect waits for all that was written before it, and all that follows waits for the effect.
    latest = last_effect = 0
    for operation in graph.operations:
        earliest = max((ready.get(operand, 0) for operand in operation.operands), default=0)
        earliest = latest if operation.has_effects else max(earliest, last_effect)
        turn = earliest + (_site(operation, device, from_arguments) - earliest) % len(Site)
        turns[turn].append(operation)
        latest, last_effect = max(latest, turn), turn if operation.has_effects else last_effect
        ready.update(dict.fromkeys(operation.results, turn))
    last = max(turns, default=0)
    turns.setdefault(last + (Site.DEVICE - last) % len(Site), [])

    groups: list[tuple[Site, Sequence[Operation]]] = []
    for turn, operations in sorted(turns.items()):
        site = Site(turn % len(Site))
        groups += [(site, [loop]) for loop in operations] if site is Site.LOOP else [(site, operations)]
    sections: list[Section] = []
    needed: set[Value] = set()
    views = _views_of_arguments(graph, [own for site, group in groups if site is Site.DEVICE for own in group])
    for site, group in reversed(groups):
        if site is Site.DEVICE and len(groups) > 1:
            group = _with_own_views(group, views, needed if sections else set(graph.outputs))
            if sections and not group:
                continue
        made = dict.fromkeys(result for operation in group for result in operation.results)
        outputs = [value for value in made if value in needed] if sections else list(graph.outputs)
        used = dict.fromkeys([*(operand for operation in group for operand in operation.operands), *outputs])
        inputs = [value for value in used if value.scope is not None and value not in made]
        dying = [position for position, value in enumerate(inputs) if value not in needed]
        sections.append(Section(site, Graph(inputs, group, outputs), dying))
        needed.difference_update(made)  # an earlier section need not make the same view for a later one
        needed.update(inputs)
    return sections[::-1]


def _views_of_arguments(graph: Graph, on_device: Sequence[Operation]) -> list[Operation]:
    """Those that only reshape, transpose or slice an argument, or another such view."""
    given, views = set(graph.inputs), []
    for operation in on_device:
        if isinstance(operation.primitive, KeepsBlocks) and given.issuperset(operation.operands):
            given.update(operation.results)
            views.append(operation)
    return views


def _with_own_views(group: Sequence[Operation], views: list[Operation], wanted: set[Value]) -> list[Operation]:
    """A section makes the views that it reads or must hand on. As another's result, a weight's would be a copy."""
    every_view = set(views)
    others = [operation for operation in group if operation not in every_view]
    read, own = wanted | {operand for operation in others for operand in operation.operands}, []
    for view in reversed(views):
        if not read.isdisjoint(view.results):
            read.update(view.operands)
            own.append(view)
    return [*reversed(own), *others]


def _site(operation: Operation, device: SectionCompiler, from_arguments: set[Value]) -> Site:
    if isinstance(operation.primitive, Transfer) and device.link_end:
        return Site.LOOP
    if operation.primitive.is_effect:
        return Site.HOST
    lacking = [value for value in (*operation.operands, *operation.results) if value.dtype in device.lacking]
    # Python's numbers arrive as float64 scalars, and are not worth a warning.
    for dtype in {value.dtype for value in lacking if value.shape and value in from_arguments} - device.warned:
        device.warned.add(dtype)
        warn(f"{device.name} has no {dtype} arithmetic, so it is done on the host; use float32 to stay on the device")
    if lacking:
        return Site.HOST
    if isinstance(operation.primitive, While | Cond):
        return Site.LOOP
    if device.runs(operation):
        return Site.DEVICE
    return Site.LOOP if isinstance(operation.primitive, Scan) else Site.HOST
