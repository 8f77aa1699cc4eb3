"""A step: a piece of work, and the arguments to call it with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from einloom._compiler.lowering.access import Access, Buffer
from einloom._compiler.lowering.kernels import Kernel
from einloom._compiler.lowering.nodes import Gate
from einloom._compiler.lowering.terms import Argument, Ref, Size
from einloom._ir.extents import Extent, Shape
from einloom._ir.primitive import Primitive
from einloom._ops.elementwise import CheckIndex

StepArgument: TypeAlias = Buffer | Extent | CheckIndex


class HostCall(NamedTuple):
    """A primitive that runs in Python, through its reference. The step's arguments are these accesses' buffers."""

    primitive: Primitive
    operands: Sequence[Access]
    results: Sequence[Access]


class Loop(NamedTuple):
    times: Extent | None  # at most, if it has a gate
    steps: list[Step]
    gate: Gate | None = None


@dataclass(eq=False)
class Step:
    work: Kernel | HostCall | Loop
    arguments: Sequence[StepArgument]
    reads: set[Buffer]
    writes: list[Buffer]
    # For a buffer that this step fills: the operands whose memory it may overwrite as it goes.
    in_place: dict[Buffer, list[Buffer]] = field(default_factory=dict)
    only_copies: bool = False
    waits: bool = True  # for all earlier steps; otherwise it may run beside the one before it


class StepArguments:
    """Numbers a step's arguments as they come up, so that its kernel names no buffer and no dynamic extent."""

    def __init__(self) -> None:
        self.listed: list[StepArgument] = []

    def add(self, argument: StepArgument) -> Argument:
        if argument not in self.listed:
            self.listed.append(argument)
        return Argument(self.listed.index(argument))

    def size(self, extent: Extent) -> Size:
        return extent if isinstance(extent, int) else self.add(extent)

    def sizes(self, shape: Shape) -> tuple[Size, ...]:
        return tuple(map(self.size, shape))

    def offset(self, offset: Extent) -> Size:
        """An argument even if static, so that kernels on different slices are the same kernel."""
        return 0 if offset == 0 else self.add(offset)

    def ref(self, access: Access, panel_axis: int | None = None) -> Ref:
        base = self.add(access.buffer)
        offset = self.offset(access.offset)
        return Ref(base, offset, access.buffer.dtype, self.sizes(access.strides), panel_axis, access.blocks)
