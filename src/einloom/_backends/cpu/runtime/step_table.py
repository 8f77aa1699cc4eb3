"""A plan as the table that the native scheduler walks.

A frame's words: the error record, the addresses of the inputs, of the new outputs and of the arena's slots, then
extents and task counts. It only holds positions in the frame, so one table serves all extents.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from einloom._backends.cpu.kernels.calling import ERROR_WORDS, Demand
from einloom._backends.cpu.kernels.generators import demand_of
from einloom._backends.cpu.kernels.scheduler import TableEntry
from einloom._backends.cpu.runtime.host_calls import HostCalls, transfer_of
from einloom._backends.cpu.runtime.loader import load_kernels
from einloom._backends.cpu.runtime.pool import Pool
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.kernels import CollectiveKernel, Kernel
from einloom._compiler.lowering.step_plan import StepPlan, in_order
from einloom._compiler.lowering.steps import HostCall, Loop, Step, StepArgument
from einloom._compiler.lowering.terms import Size
from einloom._ir.extents import Binding, Extent, Symbol, evaluate
from einloom._ops.elementwise import CheckIndex
from einloom._ops.mpi import MpiCall
from einloom._storage.allocation import address_of, aligned, too_large
from einloom._storage.dtypes import INT64, Array

_CYCLES_PER_TASK = 12_000  # less work than this is not worth handing to another core
_CYCLES_TO_WAKE_WORKERS = 100_000
_TASKS_PER_THREAD = 2  # for short steps; more as they grow, so that threads finish together
_MOST_TASKS_PER_THREAD = 16
_LONG_TASK_CYCLES = 3_000_000
_LONGEST_TASK_CYCLES = 200_000_000  # what Ctrl-C may have to wait for
_CYCLES_PER_STEP = 50
_LONG_RUN_CYCLES = 500_000_000  # for each thread
_ENDLESS = 1 << 61  # iterations
_GUESSED_ITERATIONS = 100  # of a loop that only its gate ends


class _Workload(NamedTuple):
    """Steps with the same kernel and extents split into the same number of tasks."""

    kernel: int  # its number in the table, which is quicker to hash
    arguments: tuple[Extent, ...]


class _Handle(NamedTuple):
    """One of the words of a vote, which must lie side by side."""

    vote: MpiCall
    position: int


_Entered: TypeAlias = Extent | _Workload | _Handle


class Sizing(NamedTuple):
    """What follows from the values of the dynamic extents."""

    binding: Binding
    slot_offsets: Array
    numbers: Array
    arena_bytes: int
    scratch_bytes: int
    parallel: bool
    long: bool


class StepTable:
    def __init__(self, plan: StepPlan, target: Target, pool: Pool, symbols: Sequence[Symbol] = ()) -> None:
        self.plan, self.pool = plan, pool
        self._target = target
        inputs = set(plan.inputs)
        self.new_outputs = [home for home in map(plan.homes.of, plan.outputs) if home not in inputs]
        self.first_slot = ERROR_WORDS + len(plan.inputs) + len(self.new_outputs)
        self.first_number = self.first_slot + len(plan.slot_sizes)
        self._words = {buffer: ERROR_WORDS + i for i, buffer in enumerate(plan.inputs + self.new_outputs)}
        self._words |= {buffer: self.first_slot + slot for buffer, slot in plan.slots.items()}
        self._numbers: dict[_Entered, int] = {}
        self._runs: dict[_Workload, Extent] = {}  # how often a call does each piece of work
        self.checks: list[CheckIndex] = []
        self.host_calls = HostCalls()
        self._build_table()
        loops = [step.work for step in in_order(plan.steps) if isinstance(step.work, Loop)]
        self.may_never_end = any(loop.times is None for loop in loops)
        self.sizing = lru_cache(maxsize=256)(_Sizer(self, target, symbols, list(self._numbers), self._runs))

    def _number(self, number: _Entered) -> int:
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
        self._load_kernels([step.work for step in steps if not isinstance(step.work, Loop | HostCall)])
        slots = [[] if isinstance(step.work, Loop) else list(map(self._word, step.arguments)) for step in steps]
        self._slots = np.array([word for words in slots for word in words], INT64)
        self.entries = np.zeros((len(steps), TableEntry.WORDS), INT64)
        address = address_of(self._slots)
        for row, step, words, times in zip(self.entries, steps, slots, _repetitions(self.plan.steps, 1)):
            row[: TableEntry.ALWAYS] = self._entry(step, address, words, times)
            row[TableEntry.ALWAYS] = isinstance(step.work, CollectiveKernel) or bool(transfer_of(step.work))
            if isinstance(step.work, Loop):
                self._enter_gate(row, step)
            address += len(words) * INT64.itemsize

    def _load_kernels(self, of_steps: list[Kernel]) -> None:
        numbers: dict[Kernel, int] = {}
        distinct = {id(kernel): kernel for kernel in of_steps}
        self._kernel_numbers = {key: numbers.setdefault(kernel, len(numbers)) for key, kernel in distinct.items()}
        self.kernels = list(numbers)
        self._libraries = load_kernels(self.kernels, self._target)

    def _enter_gate(self, row: Array, loop: Step) -> None:
        gates = [step.work.gate for step in in_order([loop]) if isinstance(step.work, Loop)]
        row[TableEntry.LED] = any(gates)
        if (gate := gates[0]) is None:
            return
        row[TableEntry.GATE], row[TableEntry.WANTED] = self._word(gate.flag), gate.wanted
        if gate.vote is not None:
            words = [self._number(_Handle(gate.vote, position)) for position in range(len(gate.vote.handles))]
            row[TableEntry.VOTE], row[TableEntry.ALWAYS] = words[0], True

    def _entry(self, step: Step, slots: int, words: list[int], times: Extent) -> tuple[int, int, int, int]:
        work = step.work
        if isinstance(work, Loop):
            return 0, len(list(in_order(work.steps))), self._number(_ENDLESS if work.times is None else work.times), 1
        if isinstance(work, HostCall):
            return self.host_calls.add(work, words), slots, self._number(1), step.waits
        kernel = self._kernel_numbers[id(work)]
        sized = _Workload(kernel, tuple(0 if isinstance(a, Buffer | CheckIndex) else a for a in step.arguments))
        self._runs[sized] = self._runs.get(sized, 0) + times
        return self._libraries[kernel].addresses[0], slots, self._number(sized), step.waits


def _repetitions(steps: Sequence[Step], times: Extent) -> Iterator[Extent]:
    for step in steps:
        yield times
        if isinstance(step.work, Loop):
            own = _GUESSED_ITERATIONS if step.work.times is None else step.work.times
            yield from _repetitions(step.work.steps, times * own)


class _Sizer:
    """Apart from the table, so that its cache forms no cycle and an executable's memory goes when it does."""

    def __init__(
        self,
        table: StepTable,
        target: Target,
        symbols: Sequence[Symbol],
        numbers: list[_Entered],
        runs: dict[_Workload, Extent],
    ) -> None:
        self._slot_sizes, self._kernels, self._threads = table.plan.slot_sizes, table.kernels, table.pool.threads
        self._target, self._symbols, self._numbers, self._runs = target, symbols, numbers, runs

    def __call__(self, extents: tuple[int, ...]) -> Sizing:
        binding = dict(zip(self._symbols, extents))
        numbers, scratch, cost, shared_cost = [], 0, 0, 0
        for number in self._numbers:
            if isinstance(number, _Workload):
                demand, runs = self._demand(number, binding), evaluate(self._runs[number], binding)
                numbers.append(self._tasks(demand))
                scratch = max(scratch, demand.scratch)
                cost += (demand.cost + _CYCLES_PER_STEP) * runs // max(min(numbers[-1], self._threads), 1)
                shared_cost += demand.cost * runs if numbers[-1] > 1 else 0
            elif isinstance(number, _Handle):
                numbers.append(number.vote.handles[number.position])
            else:
                numbers.append(evaluate(number, binding))
        ends = [0]
        for sizes in self._slot_sizes:
            ends.append(ends[-1] + aligned(max(evaluate(size, binding) for size in sizes)))
        if max([ends[-1], *numbers]) >= 1 << 62:
            raise too_large("the intermediate results of a compiled function", max([ends[-1], *numbers]))
        offsets, parallel = np.array(ends[:-1], INT64), shared_cost > _CYCLES_TO_WAKE_WORKERS
        return Sizing(
            binding, offsets, np.array(numbers, INT64), ends[-1], aligned(scratch), parallel, cost > _LONG_RUN_CYCLES
        )

    def _demand(self, work: _Workload, binding: Binding) -> Demand:
        def size(size: Size) -> int:
            return size if isinstance(size, int) else evaluate(work.arguments[size.number], binding)

        return demand_of(self._kernels[work.kernel], self._target, size)

    def _tasks(self, demand: Demand) -> int:
        threads = self._threads
        fewest = 1 if demand.streams else _TASKS_PER_THREAD
        each = min(max(demand.cost // (threads * _LONG_TASK_CYCLES), fewest), _MOST_TASKS_PER_THREAD)
        tasks = min(demand.cost // _CYCLES_PER_TASK, threads * each)
        tasks = tasks if tasks < threads else tasks // threads * threads
        short_enough = demand.cost // (threads * _LONGEST_TASK_CYCLES) * threads
        return min(demand.units, max(tasks if threads > 1 else 1, short_enough, 1))
