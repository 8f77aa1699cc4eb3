"""Kernels that see a whole row: running sums, and finding the largest elements."""

from __future__ import annotations

from functools import lru_cache

from einloom._backends.cuda.kernels.launches import THREADS, Frame, Work, for_threads, launch, team_size
from einloom._backends.cuda.kernels.source import IN_REGISTER, CudaModule, CudaSource
from einloom._backends.cuda.kernels.terms import convert
from einloom._compiler.lowering.kernels import RowKernel
from einloom._ops.reducing import accumulator
from einloom._storage import dtypes

_MOST_PASSES = 64


def row_launches(kernel: RowKernel, frame: Frame) -> list[Work]:
    rows, length, count = frame.count(kernel.rows), frame.size(kernel.length), frame.size(kernel.results)
    if not count:
        return []
    if kernel.operation == "cumsum":
        return for_threads(_running_sum(kernel, frame.general), rows)
    if count <= _MOST_PASSES:
        return launch(_select_few(kernel, frame.general), rows, team_size(length))
    return for_threads(_place_by_rank(kernel, frame.general), rows * length)


@lru_cache(maxsize=256)
def _running_sum(kernel: RowKernel, general: bool) -> CudaModule:
    source, dtype = CudaSource(general), kernel.target.dtype
    with source.loop("thread_number()", source.product(kernel.rows), "thread_count()") as row:
        position, wide = source.position(row, kernel.rows), accumulator(dtype)
        total = source.define(IN_REGISTER[wide], "0")
        with source.loop("0", source.size(kernel.length), "1") as i:
            element, place = (source.pointer(ref, [*position, i]) for ref in (kernel.source, kernel.target))
            source.line(f"{total} = op_add({total}, {convert(f'load({element})', dtype, wide)});")
            source.line(f"store({place}, {convert(total, wide, dtypes.arithmetic(dtype))});")
    return source.finish(THREADS)


@lru_cache(maxsize=256)
def _select_few(kernel: RowKernel, general: bool) -> CudaModule:
    source = CudaSource(general, "rows")
    with source.loop("blockIdx.x", source.product(kernel.rows), "gridDim.x") as row:
        source.line(f"select_few({_row(source, kernel, source.position(row, kernel.rows))});")
    return source.finish(THREADS)


@lru_cache(maxsize=256)
def _place_by_rank(kernel: RowKernel, general: bool) -> CudaModule:
    source, grid = CudaSource(general, "rows"), (*kernel.rows, kernel.length)
    with source.loop("thread_number()", source.product(grid), "thread_count()") as element:
        *row, i = source.position(element, grid)
        source.line(f"place_by_rank({_row(source, kernel, row)}, {i});")
    return source.finish(THREADS)


def _row(source: CudaSource, kernel: RowKernel, row: list[str]) -> str:
    elements = source.pointer(kernel.source, row), source.size(kernel.source.strides[-1]), source.size(kernel.length)
    return ", ".join([*elements, source.pointer(kernel.target, row), source.size(kernel.results)])
