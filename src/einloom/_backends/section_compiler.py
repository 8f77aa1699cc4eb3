"""What a back end supplies for the parts of a graph that run wholly on its accelerator."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from einloom._backends.links import LinkEnd
from einloom._backends.residency import AcceleratorMemory, Allocation
from einloom._errors import Error
from einloom._ir.extents import Symbol, static_shape
from einloom._ir.graph import Graph, Operation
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
