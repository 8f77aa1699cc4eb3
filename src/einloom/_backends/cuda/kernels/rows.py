"""Kernels that see a whole row: running sums, and finding the largest elements."""

from __future__ import annotations

import math
from functools import lru_cache

from einloom._backends.cuda.kernels.launches import THREADS, Frame, Work, for_threads, launch, team_size
from einloom._backends.cuda.kernels.source import IN_REGISTER, CudaModule, CudaSource
from einloom._backends.cuda.kernels.terms import convert
from einloom._compiler.lowering.kernels import RowKernel
from einloom._compiler.lowering.terms import Ref, Size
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
    return _merge_sort(kernel, frame)


def _merge_sort(kernel: RowKernel, frame: Frame) -> list[Work]:
    """The passes go back and forth between two pieces of scratch memory, and the last writes the results."""
    shape = frame.sizes((*kernel.rows, kernel.length))
    sorted_runs, spare = (frame.scratch(dtypes.INT64, shape) for _ in range(2))
    runs, launches = [1 << power for power in range((shape[-1] - 1).bit_length())], []
    for run in runs:
        one_pass = kernel if run == runs[-1] else kernel._replace(target=spare, results=kernel.length)
        launches += for_threads(_merge(one_pass, sorted_runs, frame.number(run), frame.general), math.prod(shape))
        sorted_runs, spare = spare, sorted_runs
    return launches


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
def _merge(kernel: RowKernel, sorted_runs: Ref, run: Size, general: bool) -> CudaModule:
    source, grid = CudaSource(general, "rows"), (*kernel.rows, kernel.length)
    with source.loop("thread_number()", source.product(grid), "thread_count()") as element:
        *row, i = source.position(element, grid)
        arguments = _row(source, kernel, row), source.pointer(sorted_runs, row), source.size(run), i
        source.line(f"merge_element({', '.join(arguments)});")
    return source.finish(THREADS)


def _row(source: CudaSource, kernel: RowKernel, row: list[str]) -> str:
    elements = source.pointer(kernel.source, row), source.size(kernel.source.strides[-1]), source.size(kernel.length)
    return ", ".join([*elements, source.pointer(kernel.target, row), source.size(kernel.results)])
