"""Which way a matrix product takes: our own kernels for few rows and for tiles, or cuBLAS.

| right operand | reads it in place | then |
|---|---|---|
| float32 or float64 | never | cuBLAS |
| 16 bits, like the rows | 8 rows | cuBLAS, on the tensor cores |
| narrower than the rows | 32 rows | cuBLAS, from tiles that are widened first |
| quantised | 64 rows; 1,024 in tiles of integers, on tensor cores | cuBLAS, from tiles that are dequantised first |
| grouped | 16 rows for each matrix | our own tiles |

The limits follow from counting bytes and instructions, not from measuring.
"""

from __future__ import annotations

from einloom._backends.cuda.kernels.few_rows import MOST_ROWS, few_row_launches
from einloom._backends.cuda.kernels.gemms import gemm_launches, transposed
from einloom._backends.cuda.kernels.launches import Frame, Work
from einloom._backends.cuda.kernels.many_rows import many_row_launches
from einloom._compiler.lowering.kernels import Factors, GroupedDepth, ProductKernel
from einloom._integers import ceil_div
from einloom._storage.dtypes import HALVES

_FEW_FOR_EACH_MATRIX = 16
_FEW_TO_WIDEN = 32
_FEW_IN_INTEGERS = 64
_MOST_IN_INTEGERS = 1024  # as many as any step of the engine has


def product_launches(kernel: ProductKernel, frame: Frame) -> list[Work]:
    m, n = frame.sizes([kernel.m, kernel.n])
    if kernel.grouping is not None:
        return _grouped_launches(kernel, frame) if m and n else []
    if not frame.count(kernel.batch) * m * n:
        return []
    if m <= _most_rows_in_place(kernel):
        return few_row_launches(kernel, frame, m)
    if not _has_blocks(kernel) and n <= _most_rows_in_place(swapped := _swapped(kernel)):
        return few_row_launches(swapped, frame, n, swapped=True)
    is_empty_sum = not frame.count(factors.k for factors in kernel.products)  # which cuBLAS refuses
    if is_empty_sum or (kernel.in_integers and m <= _MOST_IN_INTEGERS):
        return many_row_launches(kernel, frame)
    return gemm_launches(kernel, frame)


def _grouped_launches(kernel: ProductKernel, frame: Frame) -> list[Work]:
    m, matrices = frame.size(kernel.m), max(frame.count(kernel.batch), 1)
    reads_across_blocks = _has_blocks(kernel) and not kernel.in_integers
    if isinstance(kernel.grouping, GroupedDepth) or reads_across_blocks or m > _FEW_FOR_EACH_MATRIX * matrices:
        return many_row_launches(kernel, frame)
    return few_row_launches(kernel, frame, rows=min(m, ceil_div(2 * m, matrices)))  # some have twice the mean


def _has_blocks(kernel: ProductKernel) -> bool:
    return any(factors.right.blocks for factors in kernel.products)


def _most_rows_in_place(kernel: ProductKernel) -> int:
    if _has_blocks(kernel):
        return _FEW_IN_INTEGERS if kernel.in_integers else 0
    if any(factors.right.dtype.itemsize < factors.left.dtype.itemsize for factors in kernel.products):
        return _FEW_TO_WIDEN
    return MOST_ROWS if any(factors.right.dtype in HALVES for factors in kernel.products) else 0


def _swapped(kernel: ProductKernel) -> ProductKernel:
    """For a weight on the left. The epilogue stays as it is."""
    products = tuple(Factors(transposed(own.right), transposed(own.left), own.k) for own in kernel.products)
    return kernel._replace(m=kernel.n, n=kernel.m, products=products)
