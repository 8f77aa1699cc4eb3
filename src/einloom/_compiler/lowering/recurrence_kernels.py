"""The kernels of recurrences, as plain data like those in `kernels`."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from einloom._compiler.lowering.terms import Ref, Size
from einloom._ops.recurrence import DeltaOperands


class SlotRefs(NamedTuple):
    """See `RecurrenceInSlots`. The store is contiguous, and is changed in place."""

    slots: Size
    store: Ref
    loads: Ref
    saves: Ref


class DeltaRuleKernel(NamedTuple):
    """Strides cover the tokens, `heads`, then any features. Without `in_slots`, the tokens are one run from zeros."""

    tokens: Size
    heads: tuple[Size, ...]
    dim: Size
    value_dim: Size
    operands: DeltaOperands[Ref]
    output: Ref
    in_slots: SlotRefs | None
    gradients: DeltaOperands[Ref] | None  # if it writes these, `output` is the cotangent that it reads


class ShortConvKernel(NamedTuple):
    """Of `weight[tap, channel]` and `x[token, channel]`, with a store `[slot, past, channel]`."""

    tokens: Size
    channels: Size
    taps: int
    weight: Ref
    x: Ref
    output: Ref
    in_slots: SlotRefs


RecurrenceKernel: TypeAlias = DeltaRuleKernel | ShortConvKernel
