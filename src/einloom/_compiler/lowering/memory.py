"""Where buffers live: in each other's memory where that is safe, and else in reusable slots of one arena."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.nodes import InTurn
from einloom._compiler.lowering.step_plan import Homes
from einloom._compiler.lowering.steps import HostCall, Loop, Step
from einloom._ir.extents import Extent, upper_bound

_BEFORE_ALL_STEPS = -1


def share_memory(
    steps: Sequence[Step],
    outputs: Sequence[Buffer],
    donated: Collection[Buffer],
    homes: Homes,
    successors: Mapping[Buffer, Buffer] | None = None,
) -> list[Step]:
    """Let results overwrite operands that die with them, and drop the copies that this makes needless.

    In a loop, `successors` gives the one donated buffer in which each output may end up.
    """
    sharer = _Sharer(steps, outputs, donated, homes, successors)
    kept = []
    for time, step in enumerate(steps):
        overwrites = sharer.overwrite_operands(step, time)
        if not (overwrites and step.only_copies):
            kept.append(step)
    sharer.move_into_dead_donations(outputs)
    return kept


class _Sharer:
    """Times are positions among the steps."""

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[Buffer],
        donated: Collection[Buffer],
        homes: Homes,
        successors: Mapping[Buffer, Buffer] | None,
    ) -> None:
        self._donated, self._homes, self._successors = donated, homes, successors
        self._last_use = {buffer: time for time, step in enumerate(steps) for buffer in (*step.reads, *step.writes)}
        self._last_use.update(dict.fromkeys(outputs, len(steps)))
        self._born = dict.fromkeys(donated, _BEFORE_ALL_STEPS)  # of the buffers that may be overwritten
        self._heirs: dict[Buffer, Buffer] = {}  # who has taken over each one's memory

    def overwrite_operands(self, step: Step, time: int) -> bool:
        """Whether some result of the step takes an operand's memory. It prefers a donated one."""
        found = False
        for written in step.writes:
            if self._born.setdefault(written, time) != time:
                continue  # an earlier step has begun to fill it
            dying = [operand for operand in step.in_place.get(written, ()) if self._dies(operand, time)]
            suitable = [operand for operand in dying if self._may_hold(self._homes.of(operand), written)]
            if suitable:
                operand = max(suitable, key=lambda buffer: self._homes.of(buffer) in self._donated)
                self._heirs[operand] = written
                self._homes[written] = self._homes.of(operand)
                found = True
        return found

    def move_into_dead_donations(self, outputs: Sequence[Buffer]) -> None:
        """An output that has overwritten nothing can still move into a donated buffer that is dead by then."""
        vacant: dict[object, list[Buffer]] = defaultdict(list)
        free_after = {buffer: self._end_of_last_heir(buffer) for buffer in self._donated}
        for buffer in self._donated:
            vacant[buffer.dtype, buffer.size].append(buffer)
        for output in sorted(outputs, key=self._birth_of_home):
            home, born = self._homes.of(output), self._birth_of_home(output)
            if home in self._donated:
                continue
            candidates = vacant[output.dtype, output.size]
            for buffer in candidates:
                if free_after[buffer] < born and self._may_hold(buffer, output):
                    candidates.remove(buffer)
                    self._homes[home] = buffer
                    break

    def _dies(self, buffer: Buffer, time: int) -> bool:
        return buffer in self._born and self._last_use[buffer] == time and buffer not in self._heirs

    def _may_hold(self, home: Buffer, buffer: Buffer) -> bool:
        if self._successors is None or home not in self._donated:
            return True
        return self._successors.get(buffer, home) is home

    def _birth_of_home(self, buffer: Buffer) -> int:
        return self._born.get(self._homes.of(buffer), _BEFORE_ALL_STEPS)

    def _end_of_last_heir(self, buffer: Buffer) -> int:
        while buffer in self._heirs:
            buffer = self._heirs[buffer]
        return self._last_use.get(buffer, _BEFORE_ALL_STEPS)


def form_waves(steps: Sequence[Step], homes: Homes) -> None:
    """Clear `waits` on each step that is independent of those in the wave so far, so that it joins them."""
    read: set[Buffer] = set()
    written: dict[Buffer, Buffer] = {}
    after_lone_step = True
    for step in steps:
        reads = set(map(homes.of, step.reads))
        writes = {homes.of(buffer): buffer for buffer in step.writes}
        needs_a_result = not reads.isdisjoint(written)
        # Two steps that fill the same buffer without reading it fill different parts of it.
        overwrites = any(home in read or written.get(home, buffer) is not buffer for home, buffer in writes.items())
        step.waits = after_lone_step or _runs_alone(step) or overwrites or needs_a_result
        if step.waits:
            read, written = set(), {}
        read |= reads
        written |= writes
        after_lone_step = _runs_alone(step)
        if isinstance(step.work, Loop):
            form_waves(step.work.steps, homes)


def _runs_alone(step: Step) -> bool:
    """An effect does, so that it happens even if the next step fails."""
    work = step.work
    return isinstance(work, Loop) or (isinstance(work, HostCall) and isinstance(work.primitive, InTurn))


def assign_slots(
    steps: Sequence[Step], homes: Homes, outside: Collection[Buffer]
) -> tuple[dict[Buffer, int], list[set[Extent]]]:
    """A slot for every home that is not `outside` the arena, and the sizes in bytes that each slot must hold.

    Slots, unlike offsets, can be chosen once for all values of the dynamic extents. The largest buffers choose first,
    so the smaller ones fill the gaps between them, and never hold a slot that a larger one would have used.
    """
    first, last = _lifetimes(steps, homes)
    inside = [home for home in first if home not in outside]
    slots: dict[Buffer, int] = {}
    sizes: list[set[Extent]] = []
    taken: list[int] = []  # for each slot, a bit for each wave in which it is in use
    for home in sorted(inside, key=lambda home: -upper_bound(home.nbytes)):
        waves = (2 << last[home]) - (1 << first[home])
        slot = next((slot for slot in reversed(range(len(taken))) if not taken[slot] & waves), len(taken))
        if slot == len(taken):
            sizes.append(set())
            taken.append(0)
        slots[home] = slot
        sizes[slot].add(home.nbytes)
        taken[slot] |= waves
    return slots, sizes


def _lifetimes(steps: Sequence[Step], homes: Homes) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """The first and the last wave in which each home is used."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}

    def walk(steps: Sequence[Step], wave: int) -> int:
        for step in steps:
            wave += step.waits
            used = [homes.of(argument) for argument in step.arguments if isinstance(argument, Buffer)]
            for home in used:
                first.setdefault(home, wave)
            if isinstance(step.work, Loop):
                wave = walk(step.work.steps, wave)  # what a loop uses from outside lives through all of it
            last.update(dict.fromkeys(used, wave))
        return wave

    walk(steps, 0)
    return first, last
