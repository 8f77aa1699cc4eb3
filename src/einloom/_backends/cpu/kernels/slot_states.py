"""Where a recurrence's state lies as the tokens go by.

A token reads the state from wherever it is, and writes the next one into the slot that it saves, or else into scratch
memory. So loading and saving copy nothing, and decoding makes one pass over its slot.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from einloom._backends.cpu.kernels.calling import KernelCode
from einloom._backends.cpu.kernels.code import Index, Val, Variable, select, smaller
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._compiler.lowering.recurrence_kernels import SlotRefs
from einloom._compiler.lowering.terms import Ref
from einloom._ops.recurrence import GOES_ON


class StatePart(NamedTuple):
    """The part of every state that one unit of work has."""

    offset: Index  # within a slot
    unsaved: Pointer  # in scratch memory, with the same strides as in a slot
    clear: Callable[[], None]  # writes zeros there


class SlotStates:
    """Without `in_slots`, the tokens are one run, which starts from zeros and saves nothing."""

    def __init__(self, code: KernelCode, tokens: Index, in_slots: SlotRefs | None) -> None:
        self._code, self._tokens, self._in_slots = code, tokens, in_slots

    def runs(self) -> Iterator[tuple[Index, Index]]:
        """The first token of each, and the one after its last."""
        code, tokens, in_slots = self._code, self._tokens, self._in_slots
        if in_slots is None:
            for _ in code.when(tokens > 0):
                yield 0, tokens
            return
        stop = Variable(code.index(0))

        def goes_on() -> Val:
            load = self._index(in_slots.loads, smaller(stop.get(), tokens - 1))
            condition: Val = (stop.get() < tokens) & load.equals(GOES_ON)
            return condition

        for _ in code.repeat_while(lambda: stop.get() < tokens):
            first = stop.get()
            stop.set(first + 1)
            for _ in code.repeat_while(goes_on):
                stop.set(stop.get() + 1)
            yield first, stop.get()

    def before(self, first: Index, part: StatePart) -> Pointer:
        """The state that a run starts from."""
        if self._in_slots is None:
            part.clear()
            return part.unsaved
        slot = self._slot(self._in_slots, self._in_slots.loads, first)
        for _ in self._code.when(slot < 0):
            part.clear()
        return self._state(self._in_slots, slot, part)

    def walk(
        self, run: tuple[Index, Index], start: Pointer, part: StatePart
    ) -> Iterator[tuple[Index, Pointer, Pointer]]:
        """Each token, with the state before it and the place for the one after it, which may be the same."""
        current = Variable(start.address)
        for token in self._code.range(*run):
            after = part.unsaved
            if self._in_slots is not None:
                after = self._state(self._in_slots, self._slot(self._in_slots, self._in_slots.saves, token), part)
            yield token, Pointer(current.get(), start.dtype), after
            current.set(after.address)

    def _index(self, indices: Ref, token: Index) -> Val:
        return self._code.pointer(indices).at(token * self._code.size(indices.strides[0])).load()

    def _slot(self, in_slots: SlotRefs, indices: Ref, token: Index) -> Val:
        """Negative for none. It is kept inside the store, whatever the data."""
        slot: Val = smaller(self._index(indices, token), self._code.size(in_slots.slots) - 1)
        return slot

    def _state(self, in_slots: SlotRefs, slot: Val, part: StatePart) -> Pointer:
        stored = self._code.pointer(in_slots.store).at(slot * self._code.size(in_slots.store.strides[0]) + part.offset)
        return Pointer(select(slot < 0, part.unsaved.address, stored.address), stored.dtype)
