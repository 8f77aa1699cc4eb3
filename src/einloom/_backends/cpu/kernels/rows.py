"""Kernels that see a whole row: running sums and products, and finding the largest elements."""

from __future__ import annotations

import math

from einloom._backends.cpu.kernels import accumulating
from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import dot
from einloom._backends.cpu.kernels.largest import Selector, StridedRow, cycles_and_scratch
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import RowKernel


def demand(kernel: RowKernel, target: Target, size: Resolve) -> Demand:
    if kernel.operation in accumulating.RULES:
        return accumulating.demand(kernel, size)
    rows, length, count = math.prod(map(size, kernel.rows)), size(kernel.length), size(kernel.results)
    cycles, scratch = cycles_and_scratch(kernel.source.dtype, length, count, target)
    return Demand(rows if count else 0, rows * cycles, scratch)


def generate(code: KernelCode, kernel: RowKernel) -> None:
    if kernel.operation in accumulating.RULES:
        accumulating.generate(code, kernel)
        return
    selector = Selector(code, code.size(kernel.length), code.size(kernel.results))
    for position in code.own_units(code.sizes(kernel.rows)):
        refs = kernel.source, kernel.target
        source, target = [code.pointer(ref).at(dot(position, code.sizes(ref.strides))) for ref in refs]
        selector.select_largest(StridedRow(source, code.size(kernel.source.strides[-1])), target)
