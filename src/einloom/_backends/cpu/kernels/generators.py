"""Which generator writes which kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from einloom._backends.cpu.kernels import (
    attention,
    attention_decoding,
    attention_gradient,
    collectives,
    dequantising,
    grouped_products,
    integer_products,
    loops,
    packing,
    paged_attention,
    products,
    recurrences,
    rounded_rows,
    row_sorting,
    rows,
    serial_loops,
    tiled_loops,
)
from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import module_text
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.attention_kernels import AttentionKernel, MergeKernel, PagedAttentionKernel
from einloom._compiler.lowering.kernels import (
    CollectiveKernel,
    DequantiseKernel,
    GroupedProductKernel,
    InterleaveKernel,
    Kernel,
    LoopKernel,
    PackKernel,
    ProductKernel,
    RoundingKernel,
    RowKernel,
    SerialKernel,
    SortKernel,
)
from einloom._compiler.lowering.recurrence_kernels import RecurrenceKernel


class _KernelRules(NamedTuple):
    generate: Callable[[KernelCode, Any], None]
    demand: Callable[[Any, Target, Resolve], Demand]


_GENERATORS = {
    LoopKernel: _KernelRules(loops.generate, loops.demand),
    ProductKernel: _KernelRules(products.generate, products.demand),
    PackKernel: _KernelRules(packing.generate, packing.demand),
    AttentionKernel: _KernelRules(attention.generate, attention.demand),
    MergeKernel: _KernelRules(attention_decoding.generate_merging, attention_decoding.merging_demand),
    PagedAttentionKernel: _KernelRules(paged_attention.generate, paged_attention.demand),
    GroupedProductKernel: _KernelRules(grouped_products.generate, grouped_products.demand),
    CollectiveKernel: _KernelRules(collectives.generate, collectives.demand),
    RowKernel: _KernelRules(rows.generate, rows.demand),
    SortKernel: _KernelRules(row_sorting.generate, row_sorting.demand),
    RoundingKernel: _KernelRules(rounded_rows.generate, rounded_rows.demand),
    DequantiseKernel: _KernelRules(dequantising.generate, dequantising.demand),
    InterleaveKernel: _KernelRules(dequantising.generate_interleaving, dequantising.interleaving_demand),
}


def _generator(kernel: Kernel) -> _KernelRules:
    if isinstance(kernel, AttentionKernel) and kernel.gradients is not None:
        return _KernelRules(attention_gradient.generate, attention_gradient.demand)
    if isinstance(kernel, SerialKernel):
        return _KernelRules(partial(serial_loops.generate, _generate), partial(serial_loops.demand, demand_of))
    if isinstance(kernel, LoopKernel) and kernel.tiled:
        return _KernelRules(tiled_loops.generate, tiled_loops.demand)
    if isinstance(kernel, ProductKernel) and kernel.in_integers:
        return _KernelRules(integer_products.generate, integer_products.demand)
    if isinstance(kernel, RecurrenceKernel):
        return _KernelRules(recurrences.generate, recurrences.demand)
    return _GENERATORS[type(kernel)]


def _generate(code: KernelCode, kernel: Kernel) -> None:
    _generator(kernel).generate(code, kernel)


def kernel_text(kernel: Kernel, target: Target) -> str:
    code = KernelCode(target)
    _generate(code, kernel)
    return module_text([code])


def demand_of(kernel: Kernel, target: Target, size: Resolve) -> Demand:
    return _generator(kernel).demand(kernel, target, size)
