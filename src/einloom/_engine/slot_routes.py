"""Which slots each running sequence holds, and which of them a chunk loads and saves.

A sequence goes on in one slot, in place. A state at the end of a page becomes a snapshot where it lies, and the
sequence moves to another slot. It leaves a snapshot behind at each of its forks, and at its last full page so far.

`Keeper` in cache.py says what the methods that it names do.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from einloom._engine.pages import SlotPool
from einloom._engine.sequences import Scheduled
from einloom._ops.paged import PAGE
from einloom._ops.recurrence import FRESH


class SlotRoute(NamedTuple):
    load: int  # a slot, or FRESH
    saves: dict[int, int]  # for some counts of the sequence's tokens, the slot for the state after them


@dataclass
class _Held:
    states: dict[int, int]  # by the count of tokens in them. Between steps there is one
    shared: list[int]  # the snapshot that it began at, if others do too: their own would soon evict a system prompt's
    blank: list[int] = field(default_factory=list)  # set aside for saves that the next step cannot do without
    latest: int | None = None  # the count of pages in the last snapshot that it made


class SlotRoutes:
    def __init__(self, pool: SlotPool, context_length: int) -> None:
        self.pool, self._context_length = pool, context_length
        self._most_running = max(2 * pool.available // 3, 1)  # the rest are for snapshots and drafts
        self._held: dict[Scheduled, _Held] = {}

    def resumable(self, keys: Sequence[bytes], pages: int) -> int:
        while self._needs_snapshot(pages) and self.pool.page_of(keys[pages - 1]) is None:
            pages -= 1
        return pages

    def has_room(self, sequence: Scheduled, pages: int) -> bool:
        """Alone, it may overwrite the snapshot that it starts from."""
        others = self.pool.available - self.pool.count_idle(self._found(sequence, pages))
        return not self._held or (len(self._held) < self._most_running and others > 0)

    def start(self, sequence: Scheduled) -> None:
        found = self._found(sequence, sequence.published)
        shared = found if found and self._is_fork_of_another(sequence, sequence.published) else []
        for slot in found + shared:
            self.pool.hold(slot)
        self._held[sequence] = _Held({sequence.computed: found[0] if found else FRESH}, shared)

    def provide(self, sequence: Scheduled) -> bool:
        held = self._held[sequence]
        [slot] = held.states.values()
        return self._set_aside(sequence, 0) or (slot != FRESH and self.pool.withdraw(slot))

    def room(self, sequence: Scheduled, stop: int) -> int:
        """Drafts need a second slot, since the state before them must outlast them."""
        real = len(sequence.tokens)
        return stop if stop <= real or self._set_aside(sequence, 1) else real

    def route(self, sequence: Scheduled, start: int, stop: int) -> SlotRoute:
        """For a chunk that is about to run. It saves after its last real token, and after its last draft."""
        held, real = self._held[sequence], len(sequence.tokens)
        load, first_save = held.states[start], real if start < real < stop else stop
        saves = {first_save: self._slot_after(sequence, start)}
        if first_save < stop:
            saves[stop] = held.blank.pop()
        for pages in range(stop // PAGE, start // PAGE, -1):
            is_wanted = pages in sequence.forks or pages >= min(stop, real) // PAGE
            if is_wanted and pages * PAGE not in saves and self.pool.available:
                saves[pages * PAGE] = self.pool.take()
        held.states |= saves
        return SlotRoute(load, saves)

    def rewind(self, sequence: Scheduled, accepted: int) -> int:
        """Drop the states that have more than so many tokens in them. Gives how many the last that is left has."""
        states = self._held[sequence].states
        self._release([states.pop(count) for count in list(states) if count > accepted])
        return max(states)

    def advance(self, sequence: Scheduled, full: int) -> None:
        held, superseded = self._held[sequence], []
        for count, slot in sorted(held.states.items()):
            if count % PAGE == 0 and self._is_writable(slot):
                pages = count // PAGE
                held.states[count] = self.pool.publish(slot, sequence.keys_of(pages)[pages - 1])
                superseded.append(held.latest)
                held.latest = pages if held.states[count] == slot else None
        self._release([*held.blank, *(held.states.pop(count) for count in sorted(held.states)[:-1])])
        held.blank.clear()
        for earlier in superseded:
            if earlier and earlier not in sequence.forks:
                self.pool.forget(sequence.keys[earlier - 1])

    def release(self, sequence: Scheduled) -> None:
        held = self._held.pop(sequence)
        for pages in sorted({*sequence.forks, held.latest or 0} - {0}):
            self.pool.refresh(sequence.keys[pages - 1])
        self._release([*held.blank, *held.states.values(), *held.shared])

    def usage(self) -> float:
        return len(self._held) / self._most_running

    def _needs_snapshot(self, pages: int) -> bool:
        """A draft model does not run beyond its own context."""
        return 0 < pages * PAGE < self._context_length

    def _is_writable(self, slot: int) -> bool:
        return slot != FRESH and not self.pool.is_snapshot(slot)

    def _set_aside(self, sequence: Scheduled, spares: int) -> bool:
        """A slot to go on in, unless its own will do, and so many more. Says whether it has them."""
        held = self._held[sequence]
        [slot] = held.states.values()
        needed = spares if self._is_writable(slot) else spares + 1
        while len(held.blank) < needed and self.pool.available:
            held.blank.append(self.pool.take())
        return len(held.blank) >= needed

    def _slot_after(self, sequence: Scheduled, start: int) -> int:
        """Where a chunk goes on from the state of `start` tokens: in place, unless that state is still of use."""
        held = self._held[sequence]
        if not self._is_writable(held.states[start]) or start == len(sequence.tokens):
            return held.blank.pop()
        if start % PAGE == 0 and self.pool.available:  # a draft model runs several times before it publishes
            return self.pool.take()
        return held.states.pop(start)

    def _found(self, sequence: Scheduled, pages: int) -> list[int]:
        return self.pool.find([sequence.keys[pages - 1]]) if self._needs_snapshot(pages) else []

    def _is_fork_of_another(self, sequence: Scheduled, pages: int) -> bool:
        return any(pages in other.forks and other.keys[pages - 1] == sequence.keys[pages - 1] for other in self._held)

    def _release(self, slots: Iterable[int]) -> None:
        self.pool.release([slot for slot in slots if slot != FRESH])
