"""A plan on a GPU. A run that repeats the one before it, on the same memory, is replayed as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from einloom._backends.cuda.kernels.launches import (
    CollectiveCall,
    Frame,
    Gemm,
    GemmOperand,
    Launch,
    Scratch,
    Work,
    aligned,
)
from einloom._backends.cuda.kernels.planners import PLANNERS
from einloom._backends.cuda.kernels.source import ERROR_RECORD, ERROR_WORDS
from einloom._backends.cuda.runtime.collectives import SectionCollectives
from einloom._backends.cuda.runtime.driver import call
from einloom._backends.cuda.runtime.memory import CudaMemory
from einloom._backends.cuda.runtime.stream import Recording
from einloom._backends.residency import Allocation
from einloom._backends.section_compiler import Outcome
from einloom._compiler import pipeline
from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.step_plan import StepPlan, in_order
from einloom._compiler.lowering.steps import Loop, Step
from einloom._compiler.lowering.terms import Size
from einloom._counters import counters
from einloom._errors import Error
from einloom._ir.extents import Binding, Symbol, evaluate
from einloom._ir.graph import Graph
from einloom._ops.elementwise import CheckIndex
from einloom._storage.dtypes import INT64
from einloom._storage.encoding import Encodings

_SHAPES_KEPT = 32
_MOST_RECORDED = 20_000  # launches; a longer loop is enqueued afresh

Action = Callable[[], None]


class _Sized(NamedTuple):
    """What follows from the values of the dynamic extents."""

    binding: Binding
    work: dict[Step, tuple[Frame, list[Work]]]
    slot_offsets: list[int]  # the last is where scratch memory starts
    arena_bytes: int


class CudaSection:
    def __init__(
        self,
        gpu: CudaMemory,
        graph: Graph,
        symbols: Sequence[Symbol],
        donated: Sequence[int],
        general: bool,
        encodings: Encodings,
    ) -> None:
        fused = pipeline.fuse(graph, None, encodings)
        self.gpu, self.plan = gpu, pipeline.plan(fused, [None] * len(fused.inputs), donated)
        self.constants = [gpu.constant(buffer.constant) for buffer in fused.constants if buffer.constant]
        arguments = [argument for step in in_order(self.plan.steps) for argument in step.arguments]
        self.checks = list(dict.fromkeys(argument for argument in arguments if isinstance(argument, CheckIndex)))
        homes, positions = self.plan.homes, {buffer: position for position, buffer in enumerate(self.plan.inputs)}
        self.overwritten = sorted(positions[home] for home in set(map(homes.of, homes)) if home in positions)
        # An output lies in an input, given by its position, or in a buffer of its own.
        self.output_homes = [positions.get(home, home) for home in map(homes.of, self.plan.outputs)]
        self._sized = lru_cache(_SHAPES_KEPT)(partial(_size, self.plan, symbols, general))

    def runner(self, extents: tuple[int, ...]) -> _CudaRunner:
        return _CudaRunner(self, self._sized(extents))

    def arena_bytes(self, extents: tuple[int, ...]) -> int:
        return self._sized(extents).arena_bytes


def _size(plan: StepPlan, symbols: Sequence[Symbol], general: bool, extents: tuple[int, ...]) -> _Sized:
    binding, work, offsets = dict(zip(symbols, extents)), {}, [0]
    for step in in_order(plan.steps):
        if not isinstance(step.work, Loop):
            frame = Frame(step.arguments, binding, general)
            work[step] = frame, PLANNERS[type(step.work)](step.work, frame)
    for sizes in plan.slot_sizes:
        offsets.append(offsets[-1] + aligned(max(evaluate(size, binding) for size in sizes)))
    scratch_bytes = max((frame.scratch_bytes for frame, _ in work.values()), default=0)
    return _Sized(binding, work, offsets, offsets[-1] + scratch_bytes)


class _CudaRunner:
    def __init__(self, section: CudaSection, sized: _Sized) -> None:
        self._section, self._sized, self._gpu, self._plan = section, sized, section.gpu, section.plan
        self._own: dict[Buffer, Allocation] = {}  # the outputs, and copies of inputs that must stay as they are
        self._tables: list[Allocation] = []
        self._addresses: dict[Buffer, int] = {}
        self._arena: int | None = None
        self._bound_to: object = None  # all that the actions' addresses follow from
        self._actions: list[Action] = []
        self._recording: Recording | None = None
        self._collectives = SectionCollectives(self._gpu.stream)

    def __call__(self, inputs: Sequence[Allocation], spare: Collection[int]) -> Outcome:
        section = self._section
        try:
            with self._gpu.stream.in_use():
                given = [*inputs, *section.constants]
                self._use_copies(given, [position for position in section.overwritten if position not in spare])
                self._enqueue(given)
                outputs = [given[home] if isinstance(home, int) else self._own[home] for home in section.output_homes]
                return Outcome(outputs, self._failure())
        except BaseException:
            inputs = given = outputs = []  # the traceback keeps this frame
            self._own, self._tables, self._bound_to = {}, [], None
            raise

    def _use_copies(self, given: list[Allocation], positions: list[int]) -> None:
        for position in positions:
            buffer = self._plan.inputs[position]
            given[position] = self._own[buffer] = self._gpu.copy(given[position], into=self._own.get(buffer))

    def _enqueue(self, given: list[Allocation]) -> None:
        handles = [allocation.handle for allocation in given]
        self._arena = self._gpu.arena(self._sized.arena_bytes)
        counters.native_calls += 1
        is_repeat = (handles, self._arena) == self._bound_to
        if not is_repeat:
            self._bind_to(given)
            self._bound_to = handles, self._arena
        would_record = is_repeat and 0 < len(self._actions) <= _MOST_RECORDED
        if not self._collectives.may_use_graph(self._recording is not None, would_record):
            self._recording = None
        elif self._recording is None and would_record:
            self._recording = self._gpu.stream.capture(self._act)
        if self._recording:
            self._recording.replay()
        else:
            self._act()
        self._collectives.finish()

    def _bind_to(self, given: list[Allocation]) -> None:
        for home in self._section.output_homes:
            if not isinstance(home, int) and home not in self._own:
                self._own[home] = self._gpu.allocate(evaluate(home.nbytes, self._sized.binding))
        memory = self._own | dict(zip(self._plan.inputs, given))
        self._addresses = {buffer: allocation.handle or 0 for buffer, allocation in memory.items()}
        self._tables, self._recording = [], None
        items = (item for _, work in self._sized.work.values() for item in work)
        self._gpu.stream.load(item.module.text for item in items if isinstance(item, Launch))
        self._actions = self._clearing() + self._bind(self._plan.steps)

    def _act(self) -> None:
        for action in self._actions:
            action()

    def _clearing(self) -> list[Action]:
        if not self._section.checks:
            return []
        record = self._gpu.error_record
        return [partial(call, "cuMemsetD8Async", record.handle, 0, record.nbytes, self._gpu.stream.handle)]

    def _failure(self) -> Error | None:
        if not self._section.checks:
            return None
        number, *details = self._gpu.download(self._gpu.error_record, INT64, (ERROR_WORDS,)).tolist()
        return self._section.checks[number - 1].error(*details) if number else None

    def _bind(self, steps: Sequence[Step]) -> list[Action]:
        """All that capture forbids happens here: loading modules, starting cuBLAS, and uploading pointers."""
        actions: list[Action] = []
        for step in steps:
            if isinstance(step.work, Loop):
                assert step.work.gate is None and step.work.times is not None  # Python drives the others
                actions += self._bind(step.work.steps) * evaluate(step.work.times, self._sized.binding)
                continue
            frame, work = self._sized.work[step]
            actions += [self._action(frame, item) for item in work]
        return actions

    def _action(self, frame: Frame, work: Work) -> Action:
        if isinstance(work, CollectiveCall):
            return self._collectives.action(work, partial(self._word, frame))
        if isinstance(work, Gemm):
            addresses = [self._matrices(frame, operand) for operand in (work.a, work.b, work.c)]
            return partial(self._gpu.blas.multiply, work, addresses)
        stream, words = self._gpu.stream, np.array([self._word(frame, word) for word in work.module.words], INT64)
        return partial(stream.launch, stream.function(work.module.text), work.blocks, work.threads, words)

    def _matrices(self, frame: Frame, operand: GemmOperand) -> int:
        first = self._word(frame, operand.base) + operand.offset * operand.dtype.itemsize
        if operand.offsets is None:
            return first
        pointers = first + np.array(operand.offsets, INT64) * operand.dtype.itemsize
        self._tables.append(self._gpu.upload(pointers, counted=False))
        return int(self._tables[-1].handle)

    def _word(self, frame: Frame, word: Size) -> int:
        if word == ERROR_RECORD:
            return int(self._gpu.error_record.handle)
        value, offsets = word if isinstance(word, int) else frame.arguments[word.number], self._sized.slot_offsets
        if isinstance(value, int):
            return value
        if isinstance(value, CheckIndex):
            return self._section.checks.index(value) + 1
        assert self._arena is not None
        if isinstance(value, Scratch):
            return self._arena + offsets[-1] + value.start
        home = self._plan.homes.of(value)
        return self._addresses[home] if home in self._addresses else self._arena + offsets[self._plan.slots[home]]
