"""Compiled programs on disk, so that a later process skips the whole compiler. Their kernels are cached apart.

An entry is keyed by the traced graph, never by the function that made it, since Python code can depend on anything.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from einloom._backends import disk_cache
from einloom._backends.cpu.runtime.cache_key import COMPILER_SOURCE, cache_key
from einloom._backends.cpu.runtime.fingerprint import Fingerprint, fingerprint
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.step_plan import StepPlan, in_order
from einloom._compiler.lowering.steps import HostCall
from einloom._ir.extents import Polynomial, largest_size
from einloom._ir.graph import Graph
from einloom._ir.primitive import LARGEST_FOLDED
from einloom._ir.value import Value, constant
from einloom._ops.elementwise import CheckIndex
from einloom._storage.block_table import FORMATS, BlockFormat
from einloom._storage.dtypes import as_dtype
from einloom._storage.encoding import Encodings
from einloom._storage.layouts import Layout

Layouts: TypeAlias = tuple[Layout | None, ...]
# For each input, the layout that it has, or else whether it may be given one.
LayoutStates: TypeAlias = tuple[Layout | bool, ...]


class Situation(NamedTuple):
    """How a call's arguments are held, which a shard's part or a spec need not share with the graph's types."""

    encodings: Encodings
    states: LayoutStates


class PlannedProgram(NamedTuple):
    plan: StepPlan
    layouts: Layouts  # in which it reads its arguments, and then its constants
    constant_states: LayoutStates  # as they were when those were chosen


class ProgramCache:
    """The entries of one graph."""

    def __init__(self, of_graph: Fingerprint, donated: Sequence[int], target: Target) -> None:
        self._of_graph, self._donated, self._target = of_graph, list(donated), target

    @classmethod
    def of(cls, graph: Graph, donated: Sequence[int], target: Target) -> ProgramCache | None:
        of_graph = None if COMPILER_SOURCE.digest is None else fingerprint(graph)
        return None if of_graph is None else cls(of_graph, donated, target)

    def read(self, situation: Situation) -> PlannedProgram | None:
        stored = disk_cache.read(self._key(situation), "programs")
        program: PlannedProgram | None = None if stored is None else _Reader(stored, self._of_graph).load()
        return program

    def write(self, situation: Situation, program: PlannedProgram) -> None:
        own = set(self._of_graph.constants)
        folded = [x.constant for x in program.plan.inputs if x.constant and x.constant.storage not in own]
        is_plain = all(largest_size(x.shape) <= LARGEST_FOLDED and not x.type._encoding for x in folded)
        calls_python = any(isinstance(step.work, HostCall) for step in in_order(program.plan.steps))
        if is_plain and not calls_python and not COMPILER_SOURCE.has_changed():
            written = io.BytesIO()
            _Writer(written, self._of_graph).dump(program)
            disk_cache.write(self._key(situation), written.getvalue(), "programs")

    def _key(self, situation: Situation) -> str:
        return cache_key(f"{self._of_graph.digest} {self._donated} {situation}", self._target)


def _format_named(name: str) -> BlockFormat:
    return FORMATS[name]


class _Writer(pickle.Pickler):
    """The graph's own constants and lines go by their numbers, and the reader's graph supplies them."""

    def __init__(self, file: io.BytesIO, of_graph: Fingerprint) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._constants = {storage: number for number, storage in enumerate(of_graph.constants)}
        self._lines = {location: number for number, location in enumerate(of_graph.locations)}

    def persistent_id(self, item: object) -> object:
        if type(item) is Value and item.storage in self._constants:
            return item.type, self._constants[item.storage]
        if type(item) is CheckIndex and item.location is not None:
            return replace(item, location=None), self._lines.get(item.location)
        return None

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Polynomial):  # its hash is another in each process
            return Polynomial, (item.terms,)
        if isinstance(item, BlockFormat):
            return _format_named, (item.name,)
        if isinstance(item, np.dtype):
            return as_dtype, (item.name,)
        if isinstance(item, Value):
            return constant, (np.array(item.stored().read(), order="C"), item.names)
        return NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, stored: bytes, of_graph: Fingerprint) -> None:
        super().__init__(io.BytesIO(stored))
        self._of_graph = of_graph

    def persistent_load(self, reference: Any) -> object:
        item, number = reference
        if isinstance(item, CheckIndex):
            return item if number is None else replace(item, location=self._of_graph.locations[number])
        return Value(item, None, self._of_graph.constants[number])
