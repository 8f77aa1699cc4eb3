"""Scatters of whole rows, in order."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._backends.cpu.kernels.calling import KernelCode
from einloom._backends.cpu.kernels.code import fitting, product, smaller
from einloom._backends.cpu.kernels.terms import Evaluation
from einloom._compiler.lowering.kernels import LoopKernel
from einloom._integers import ceil_div


def scatters_rows(kernel: LoopKernel) -> bool:
    """Whether its updates come in order, each to a row along the last kept axis."""
    indexed = kernel.body.stores[0].indexed
    if indexed is None or not kernel.reduced or kernel.along_rows:
        return False
    return indexed.indices.strides[len(kernel.kept) - 1] == 0 and not any(term.per_row for term in kernel.body.terms)


def generate_rows(code: KernelCode, kernel: LoopKernel, chunk: int, widths: Sequence[int]) -> None:
    """A task walks the indices once for all of its columns, so that it reads each update in one stretch."""
    *outer, last = code.sizes(kernel.kept)
    grid = [*outer, ceil_div(last, chunk)]
    for before, start, stop in code.runs(*code.share(product(grid)), grid):
        first = start * chunk
        columns = smaller(stop * chunk, last) - first
        for update in code.grid(code.sizes(kernel.reduced)):
            for column, lanes in code.spans(columns, fitting(widths, last)):
                position = [*before, first + column, *update]
                Evaluation(code, kernel.body, position, len(outer), lanes, lambda _: None).store(kernel.body.stores)
