"""Which composites have kernels on a GPU, and what each kind of kernel comes to there."""

from __future__ import annotations

from collections.abc import Callable

from einloom._backends.cuda.kernels.attention import attention_launches
from einloom._backends.cuda.kernels.launches import Work
from einloom._backends.cuda.kernels.loops import loop_launches
from einloom._backends.cuda.kernels.products import product_launches
from einloom._backends.cuda.kernels.rows import row_launches
from einloom._compiler.lowering.attention_kernels import AttentionKernel
from einloom._compiler.lowering.kernels import LoopKernel, ProductKernel, RowKernel
from einloom._compiler.lowering.legalize import has_kernel
from einloom._ir.primitive import Composite

# Each takes a kernel and its step's `Frame`.
PLANNERS: dict[type, Callable[..., list[Work]]] = {
    LoopKernel: loop_launches,
    ProductKernel: product_launches,
    AttentionKernel: attention_launches,
    RowKernel: row_launches,
}


def has_cuda_kernel(composite: Composite) -> bool:
    return has_kernel(composite)
