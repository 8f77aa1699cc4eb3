"""Which composites have kernels on a GPU, and what each kind of kernel comes to there."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einloom._backends.cuda.kernels.attention import attention_launches
from einloom._backends.cuda.kernels.blocks import dequantise_launches, rounding_launches
from einloom._backends.cuda.kernels.collectives import collective_launches
from einloom._backends.cuda.kernels.launches import Work
from einloom._backends.cuda.kernels.loops import loop_launches
from einloom._backends.cuda.kernels.paged import paged_attention_launches
from einloom._backends.cuda.kernels.products import product_launches
from einloom._backends.cuda.kernels.recurrences import delta_rule_launches, short_conv_launches
from einloom._backends.cuda.kernels.row_sorting import sort_launches
from einloom._backends.cuda.kernels.rows import row_launches
from einloom._compiler.lowering.attention_kernels import AttentionKernel, PagedAttentionKernel
from einloom._compiler.lowering.kernels import (
    CollectiveKernel,
    DequantiseKernel,
    LoopKernel,
    ProductKernel,
    RoundingKernel,
    RowKernel,
    SortKernel,
)
from einloom._compiler.lowering.legalize import has_kernel, legalize
from einloom._compiler.lowering.long_reductions import across_blocks
from einloom._compiler.lowering.recurrence_kernels import DeltaRuleKernel, ShortConvKernel
from einloom._control.slot_recurrences import RecurrenceInSlots
from einloom._ir.primitive import Composite, Primitive
from einloom._ir.value import Value
from einloom._ops.grouped import GroupedContract, GroupedOuter
from einloom._ops.paged import PagedAttention
from einloom._ops.reducing import Reduce

# Each takes a kernel and its step's `Frame`.
PLANNERS: dict[type, Callable[..., list[Work]]] = {
    CollectiveKernel: collective_launches,
    LoopKernel: loop_launches,
    ProductKernel: product_launches,
    RoundingKernel: rounding_launches,
    DequantiseKernel: dequantise_launches,
    SortKernel: sort_launches,
    AttentionKernel: attention_launches,
    RowKernel: row_launches,
    PagedAttentionKernel: paged_attention_launches,
    DeltaRuleKernel: delta_rule_launches,
    ShortConvKernel: short_conv_launches,
}


def legalize_for_cuda(primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value] | None:
    if isinstance(primitive, Reduce) and (result := across_blocks(primitive, operands[0])) is not None:
        return [result]
    return legalize(primitive, operands)


def has_cuda_kernel(composite: Composite) -> bool:
    also_here = PagedAttention | RecurrenceInSlots | GroupedContract | GroupedOuter
    return has_kernel(composite) or isinstance(composite, also_here)
