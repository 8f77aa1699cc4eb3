"""Sorting a grouped product's rows by their matrix, in one launch and without atomics, so the order is stable.

A block for each group counts the rows before its own, and writes its own after them. The rows that name no matrix are
one more group. `used` has a *slot* for each group or, if the rows are fewer, for each place in the order. A slot holds
a group that has rows, or else -1, so a product needs no more blocks than that and no number from the device.
"""

from __future__ import annotations

from functools import lru_cache

from einloom._backends.cuda.kernels.launches import THREADS, Frame, Work, launch, team_size
from einloom._backends.cuda.kernels.source import CudaModule, CudaSource
from einloom._compiler.lowering.kernels import SortKernel


def slot_count(rows: int, matrices: int) -> int:
    return min(rows, matrices + 1)


def sort_launches(kernel: SortKernel, frame: Frame) -> list[Work]:
    threads = team_size(max(frame.size(kernel.rows), 1))
    return launch(_module(kernel, frame.general), frame.size(kernel.choices) + 1, threads)


@lru_cache(maxsize=1024)
def _module(kernel: SortKernel, general: bool) -> CudaModule:
    source, matrices = CudaSource(general, "row_sorting"), kernel.choices
    sizes = map(source.size, (kernel.groups.strides[0], kernel.rows, matrices))
    arguments = ", ".join([source.pointer(kernel.groups), *sizes, *map(source.pointer, kernel.order)])
    with source.loop("blockIdx.x", f"{source.size(matrices)} + 1", "gridDim.x") as group:
        source.line(f"sort_group({group}, {arguments});")
    return source.finish(THREADS)
