"""A compiled program as plain data: its steps, and where their buffers live. Running one needs no compiler."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.steps import Loop, Step
from einloom._ir.extents import Extent


class Homes(dict[Buffer, Buffer]):
    """The buffer whose memory a buffer uses: its own, unless it has taken over another's."""

    def of(self, buffer: Buffer) -> Buffer:
        while buffer in self:
            buffer = self[buffer]
        return buffer


class StepPlan(NamedTuple):
    steps: list[Step]
    inputs: list[Buffer]  # the program's arguments, then its constants
    outputs: list[Buffer]
    homes: Homes
    slots: dict[Buffer, int]  # of the arena, for each home that lies in it
    slot_sizes: list[set[Extent]]  # the bytes that each slot must hold


def in_order(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, with a loop's own steps right after it."""
    for step in steps:
        yield step
        if isinstance(step.work, Loop):
            yield from in_order(step.work.steps)
