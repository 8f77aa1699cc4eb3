"""A graph compiled in shards. Calling it is like calling any other, but its results stay split."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from itertools import islice
from typing import cast

from einloom._backends.accelerator_program import AcceleratorProgram
from einloom._backends.device import Device, Prepared
from einloom._backends.links import NO_OFFER
from einloom._compiler import pipeline
from einloom._distributed.job import processes_for
from einloom._distributed.split_storage import joined, local_parts
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph
from einloom._ir.printer import format_graph
from einloom._ir.sharding import Sharding
from einloom._ir.types import Names, TensorType
from einloom._ir.value import Value, types_of
from einloom._storage.storage import Source, Storage


class ShardedProgram:
    def __init__(
        self, device: Device, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int], sharding: Sharding
    ) -> None:
        self.processes = processes_for(sharding.count)
        self.partitioned = split = pipeline.split(graph, sharding, self.processes)
        self.output_names = [type_.names for type_ in types_of(graph.outputs)]
        self._donated = set(donated)
        owners = [i for i, cut in enumerate(split.inputs) for _ in (self.processes.local if cut else range(1))]
        donated_parts = [i for i, owner in enumerate(owners) if owner in self._donated]
        self._compiled = device.compile(split.graph, symbols, donated_parts)
        may_link = self.processes.is_distributed and isinstance(self._compiled, AcceleratorProgram)
        self.offer = cast(AcceleratorProgram, self._compiled).offer() if may_link else NO_OFFER
        text = f"{format_graph(graph)}\n{sharding}" if self.processes.is_distributed else ""
        self.digest = hashlib.sha256(text.encode()).hexdigest()[:12]

    def arena_bytes(self, extents: tuple[int, ...]) -> int:
        return self._compiled.arena_bytes(extents)

    def prepare(self, arguments: Sequence[Source], extents: tuple[int, ...]) -> ShardedCall:
        sources: list[Source] = []
        for i, (argument, cut) in enumerate(zip(arguments, self.partitioned.inputs)):
            if cut is None:
                sources.append(argument)
                continue
            parts = local_parts(argument, cut, self.processes)
            if i in self._donated and isinstance(argument, Storage) and not argument.exclusive:
                for part in parts:
                    if isinstance(part, Storage):
                        part.mark_shared()
            sources += parts
        return ShardedCall(self, self._compiled.prepare(sources, extents), extents)


class ShardedCall:
    def __init__(self, program: ShardedProgram, call: Prepared, extents: tuple[int, ...]) -> None:
        self._program, self._call = program, call
        self._join_results(extents)

    def rebind(self, leading: Sequence[Source], extents: tuple[int, ...]) -> None:
        assert not any(self._program.partitioned.inputs[: len(leading)]), "only whole arguments can be replaced"
        self._call.rebind(leading, extents)
        self._join_results(extents)

    def _join_results(self, extents: tuple[int, ...]) -> None:
        program = self._program
        self._activity = f"runs the program {program.digest}" + (f" with the extents {extents}" if extents else "")
        values, count = iter(self._call.results), len(program.processes.local)
        self.results = [
            joined(list(islice(values, count)), cut, names, program.processes) if cut else _named(next(values), names)
            for cut, names in zip(program.partitioned.outputs, program.output_names)
        ]

    def run(self) -> None:
        self._program.processes.together(self._activity, self._call.run, self._program.offer)


def _named(result: Value, names: Names) -> Value:
    """Not `rename`, after which donating it would cost a copy."""
    return Value(TensorType(result.dtype, result.shape, names), None, result.storage)
