"""A plan as the table that the native scheduler walks, and the frames that a run fills in.

A frame's words: the error record, the addresses of the inputs, of the new outputs and of the arena's slots, then
extents and task counts. The table only holds positions in the frame, so one table serves all extents.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from einloom._backends.cpu.calling import ERROR_WORDS, Demand
from einloom._backends.cpu.generators import demand_of
from einloom._backends.cpu.scheduler import Entry, Job
from einloom._backends.cpu.target import Target
from einloom._ir.dtypes import INT64, Array
from einloom._ir.extents import Binding, Extent, Symbol, evaluate
from einloom._ir.memory import ALIGNMENT, address_of, allocate_region, too_large
from einloom._lowering.access import Buffer
from einloom._lowering.kernels import CollectiveKernel, Kernel, Size
from einloom._lowering.memory import in_order
from einloom._lowering.plan import Plan
from einloom._lowering.steps import HostCall, Loop, Step, StepArgument
from einloom._ops.elementwise import CheckIndex
from einloom._runtime.host_calls import HOST_FAILURE, HostCalls
from einloom._runtime.loader import load_kernel
from einloom._runtime.pool import Pool

_CYCLES_PER_TASK = 12_000  # less work than this is not worth handing to another core
_CYCLES_TO_WAKE_WORKERS = 100_000
_TASKS_PER_THREAD = 2  # for short steps; more as they grow, so that threads finish together
_MOST_TASKS_PER_THREAD = 16
_LONG_TASK_CYCLES = 3_000_000


class _Work(NamedTuple):
    """Steps with the same kernel and extents split into the same number of tasks."""

    kernel: Kernel
    arguments: tuple[Extent, ...]


class Sizing(NamedTuple):
    """What follows from the values of the dynamic extents."""

    binding: Binding
    slot_offsets: Array
    numbers: Array
    arena_bytes: int
    scratch_bytes: int
    parallel: bool


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Schedule:
    def __init__(self, plan: Plan, target: Target, pool: Pool, symbols: Sequence[Symbol] = ()) -> None:
        self.plan, self.pool = plan, pool
        self._target = target
        inputs = set(plan.inputs)
        self.new_outputs = [home for home in map(plan.homes.of, plan.outputs) if home not in inputs]
        self.first_slot = ERROR_WORDS + len(plan.inputs) + len(self.new_outputs)
        self.first_number = self.first_slot + len(plan.slot_sizes)
        self._words = {buffer: ERROR_WORDS + i for i, buffer in enumerate(plan.inputs + self.new_outputs)}
        self._words |= {buffer: self.first_slot + slot for buffer, slot in plan.slots.items()}
        self._numbers: dict[Extent | _Work, int] = {}
        self._uses: dict[Hashable, int] = {}
        self.checks: list[CheckIndex] = []
        self.host_calls = HostCalls()
        self._build_table()
        self.sizing = lru_cache(maxsize=256)(_Sizer(self, target, symbols, list(self._numbers), self._uses))

    def _number(self, number: Extent | _Work) -> int:
        self._uses[number] = self._uses.get(number, 0) + 1
        return self._numbers.setdefault(number, self.first_number + len(self._numbers))

    def _word(self, argument: StepArgument) -> int:
        if isinstance(argument, Buffer):
            return self._words[self.plan.homes.of(argument)]
        if isinstance(argument, CheckIndex):
            self.checks.append(argument)
            return self._number(len(self.checks))
        return self._number(argument)

    def _build_table(self) -> None:
        steps = list(in_order(self.plan.steps))
        kernels = dict.fromkeys(step.work for step in steps if not isinstance(step.work, Loop | HostCall))
        self._libraries = {kernel: load_kernel(kernel, self._target) for kernel in kernels}
        slots = [[] if isinstance(step.work, Loop) else list(map(self._word, step.arguments)) for step in steps]
        self._slots = np.array([word for words in slots for word in words], INT64)
        self.table = np.zeros((len(steps), Entry.WORDS), INT64)
        address = address_of(self._slots)
        for row, step, words in zip(self.table, steps, slots):
            row[:] = *self._entry(step, address, words), isinstance(step.work, CollectiveKernel)
            address += len(words) * INT64.itemsize

    def _entry(self, step: Step, slots: int, words: list[int]) -> tuple[int, int, int, int]:
        work = step.work
        if isinstance(work, Loop):
            return 0, len(list(in_order(work.steps))), self._number(work.times), 1
        if isinstance(work, HostCall):
            return self.host_calls.add(work, words), slots, self._number(1), step.waits
        extents = tuple(0 if isinstance(a, Buffer | CheckIndex) else a for a in step.arguments)
        return self._libraries[work].addresses[0], slots, self._number(_Work(work, extents)), step.waits


class _Sizer:
    """Apart from the schedule, so that its cache forms no cycle and an executable's memory goes when it does."""

    def __init__(
        self,
        schedule: Schedule,
        target: Target,
        symbols: Sequence[Symbol],
        numbers: list[Extent | _Work],
        uses: dict[Hashable, int],
    ) -> None:
        self._slot_sizes, self._threads = schedule.plan.slot_sizes, schedule.pool.threads
        self._target, self._symbols, self._numbers, self._uses = target, symbols, numbers, uses
        self._loops = any(isinstance(step.work, Loop) for step in schedule.plan.steps)

    def __call__(self, extents: tuple[int, ...]) -> Sizing:
        binding = dict(zip(self._symbols, extents))
        numbers, scratch, shared_cost = [], 0, 0
        for number in self._numbers:
            if isinstance(number, _Work):
                demand = self._demand(number, binding)
                numbers.append(self._tasks(demand))
                scratch = max(scratch, demand.scratch)
                shared_cost += demand.cost * self._uses[number] if numbers[-1] > 1 else 0
            else:
                numbers.append(evaluate(number, binding))
        ends = [0]
        for sizes in self._slot_sizes:
            ends.append(ends[-1] + _aligned(max(evaluate(size, binding) for size in sizes)))
        if max([ends[-1], *numbers]) >= 1 << 62:
            raise too_large("the intermediate results of a compiled function", max([ends[-1], *numbers]))
        parallel = shared_cost > (0 if self._loops else _CYCLES_TO_WAKE_WORKERS)
        return Sizing(
            binding, np.array(ends[:-1], INT64), np.array(numbers, INT64), ends[-1], _aligned(scratch), parallel
        )

    def _demand(self, work: _Work, binding: Binding) -> Demand:
        def size(size: Size) -> int:
            return size if isinstance(size, int) else evaluate(work.arguments[size.number], binding)

        return demand_of(work.kernel, self._target, size)

    def _tasks(self, demand: Demand) -> int:
        threads = self._threads
        fewest = 1 if demand.streams else _TASKS_PER_THREAD
        each = min(max(demand.cost // (threads * _LONG_TASK_CYCLES), fewest), _MOST_TASKS_PER_THREAD)
        tasks = min(demand.cost // _CYCLES_PER_TASK, threads * each)
        tasks = tasks if tasks < threads else tasks // threads * threads
        return min(demand.units, max(tasks, 1) if threads > 1 else 1)


class Workspace:
    """The memory for one run at a time: a frame, an arena and each thread's scratch."""

    def __init__(self, schedule: Schedule) -> None:
        self._pool, self._checks, self._host_calls = schedule.pool, schedule.checks, schedule.host_calls
        self._first_slot, self._first_number = schedule.first_slot, schedule.first_number
        self._job = (ctypes.c_int64 * Job.WORDS)()
        self._job_address = ctypes.addressof(self._job)
        self._job[Job.TABLE], self._job[Job.STEPS] = address_of(schedule.table), len(schedule.table)
        self._memory = allocate_region(0, "")
        self.sizing: Sizing | None = None
        self._frame: Any = None

    def prepare(self, sizing: Sizing, addresses: list[int]) -> None:
        if sizing is not self.sizing:
            self._resize(sizing)
        self._frame[ERROR_WORDS : self._first_slot] = addresses

    def _resize(self, sizing: Sizing) -> None:
        self.sizing = None
        needed = sizing.arena_bytes + sizing.scratch_bytes * self._pool.threads + ALIGNMENT
        if needed > self._memory.size:
            self._memory = allocate_region(0, "")  # so that the old and the new are never held together
            self._memory = allocate_region(needed, "the intermediate results of a compiled function")
        if self._frame is None:
            self._frame = (ctypes.c_int64 * (self._first_number + len(sizing.numbers)))()
        start, words = _aligned(address_of(self._memory)), np.frombuffer(self._frame, INT64)
        words[self._first_slot : self._first_number] = sizing.slot_offsets + start
        words[self._first_number :] = sizing.numbers
        self._job[Job.FRAME] = ctypes.addressof(self._frame)
        self._job[Job.SCRATCH], self._job[Job.SCRATCH_BYTES] = start + sizing.arena_bytes, sizing.scratch_bytes
        self._host_calls.bind(ctypes.addressof(self._frame), sizing.binding)
        self.sizing, self._parallel = sizing, sizing.parallel

    def run(self) -> None:
        self._frame[0] = 0
        self._pool.run(self._job_address, self._parallel)
        if self._frame[0]:
            failure, index, low, high = self._frame[:ERROR_WORDS]
            if failure == HOST_FAILURE:
                raise self._host_calls.take_failure(ctypes.addressof(self._frame))
            raise self._checks[failure - 1].error(index, low, high)

    def time_parts(self, lengths: Sequence[int]) -> list[float]:
        """Run the table in consecutive parts of these lengths, and give the seconds that each took."""
        job, seconds = self._job, []
        whole = job[Job.TABLE], job[Job.STEPS]
        try:
            for length in lengths:
                job[Job.STEPS], start = length, time.perf_counter()
                self._pool.run(self._job_address, self._parallel)
                seconds.append(time.perf_counter() - start)
                job[Job.TABLE] += length * Entry.WORDS * INT64.itemsize
        finally:
            job[Job.TABLE], job[Job.STEPS] = whole
        return seconds
