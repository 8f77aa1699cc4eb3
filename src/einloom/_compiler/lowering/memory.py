"""Where buffers live: in each other's memory where that is safe, and else in reusable slots of one arena."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.steps import Loop, Step
from einloom._ir.extents import Extent, upper_bound


class Homes(dict[Buffer, Buffer]):
    """The buffer whose memory a buffer uses: its own, unless it has taken over another's."""

    def of(self, buffer: Buffer) -> Buffer:
        while buffer in self:
            buffer = self[buffer]
        return buffer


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
    last_use = {buffer: i for i, step in enumerate(steps) for buffer in (*step.reads, *step.writes)}
    last_use.update(dict.fromkeys(outputs, len(steps)))
    born: dict[Buffer, int] = dict.fromkeys(donated, -1)
    heirs: dict[Buffer, Buffer] = {}

    def may_hold(home: Buffer, buffer: Buffer) -> bool:
        return successors is None or home not in donated or successors.get(buffer, home) is home

    kept = []
    for i, step in enumerate(steps):
        needless = False
        for written in step.writes:
            if born.setdefault(written, i) != i:
                continue
            dying = [b for b in step.in_place.get(written, ()) if b in born and last_use[b] == i and b not in heirs]
            dying = [buffer for buffer in dying if may_hold(homes.of(buffer), written)]
            if dying:
                operand = max(dying, key=lambda buffer: homes.of(buffer) in donated)
                heirs[operand], homes[written], needless = written, homes.of(operand), step.only_copies
        if not needless:
            kept.append(step)

    # An output that found no home this way can still move into a donated buffer that is dead by then.
    vacant: dict[object, list[tuple[int, Buffer]]] = defaultdict(list)
    for buffer in donated:
        tenant = buffer
        while tenant in heirs:
            tenant = heirs[tenant]
        vacant[buffer.dtype, buffer.size].append((last_use.get(tenant, -1), buffer))
    for output in sorted(outputs, key=lambda output: born.get(homes.of(output), -1)):
        home, candidates = homes.of(output), vacant[output.dtype, output.size]
        if home not in donated:
            free = next((c for c in candidates if c[0] < born.get(home, -1) and may_hold(c[1], output)), None)
            if free is not None:
                candidates.remove(free)
                homes[home] = free[1]
    return kept


def form_waves(steps: Sequence[Step], homes: Homes) -> None:
    """Clear `waits` on each step that is independent of those since the last barrier."""
    read: set[Buffer] = set()
    written: dict[Buffer, Buffer] = {}
    after_loop = True
    for step in steps:
        reads, writes = set(map(homes.of, step.reads)), {homes.of(buffer): buffer for buffer in step.writes}
        # Two steps that fill the same buffer without reading it fill different parts of it.
        overwrites = any(home in read or written.get(home, buffer) is not buffer for home, buffer in writes.items())
        step.waits = after_loop or isinstance(step.work, Loop) or overwrites or not reads.isdisjoint(written)
        if step.waits:
            read, written = set(), {}
        read |= reads
        written |= writes
        after_loop = isinstance(step.work, Loop)
        if isinstance(step.work, Loop):
            form_waves(step.work.steps, homes)


def in_order(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, with a loop's own steps right after it."""
    for step in steps:
        yield step
        if isinstance(step.work, Loop):
            yield from in_order(step.work.steps)


def assign_slots(
    steps: Sequence[Step], homes: Homes, outside: Collection[Buffer]
) -> tuple[dict[Buffer, int], list[set[Extent]]]:
    """A slot for every home that is not `outside` the arena, and the sizes in bytes that each slot must hold.

    Slots, unlike offsets, can be chosen once for all values of the dynamic extents.
    """
    first, last = _lifetimes(steps, homes)
    events = sorted(
        (wave, ends, i, home)
        for i, home in enumerate(first)
        if home not in outside
        for wave, ends in ((first[home], False), (last[home], True))
    )
    slots: dict[Buffer, int] = {}
    sizes: list[set[Extent]] = []
    free: list[tuple[int, int]] = []  # largest size and slot, sorted
    for _, ends, _, home in events:
        if ends:
            insort(free, (max(map(upper_bound, sizes[slots[home]])), slots[home]))
            continue
        need = upper_bound(home.nbytes)
        at = bisect_left(free, (need, 0))
        if at < len(free) and free[at][0] <= 2 * need:
            slots[home] = free.pop(at)[1]
        elif at > 0 and 4 * free[at - 1][0] >= need:
            slots[home] = free.pop(at - 1)[1]
        else:
            slots[home] = len(sizes)
            sizes.append(set())
        sizes[slots[home]].add(home.nbytes)
    return slots, sizes


def _lifetimes(steps: Sequence[Step], homes: Homes) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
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
