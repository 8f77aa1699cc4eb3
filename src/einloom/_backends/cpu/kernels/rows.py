"""Kernels that see a whole row: running sums, and finding the largest elements."""

from __future__ import annotations

import math
from collections.abc import Iterator

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import Index, Variable, dot
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, convert
from einloom._backends.cpu.kernels.largest import Selector, StridedRow, cycles_and_scratch
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import RowKernel
from einloom._ops.reducing import accumulator
from einloom._storage import dtypes


def demand(kernel: RowKernel, target: Target, size: Resolve) -> Demand:
    rows, length, count = math.prod(map(size, kernel.rows)), size(kernel.length), size(kernel.results)
    if kernel.operation == "cumsum":
        cycles, scratch = 4 * length, 0
    else:
        cycles, scratch = cycles_and_scratch(kernel.source.dtype, length, count, target)
    return Demand(rows if count else 0, rows * cycles, scratch)


def generate(code: KernelCode, kernel: RowKernel) -> None:
    length = code.size(kernel.length)
    if kernel.operation == "cumsum":
        for row, target in _own_rows(code, kernel):
            _running_sum(code, row, target, length)
        return
    selector = Selector(code, length, code.size(kernel.results))
    for row, target in _own_rows(code, kernel):
        selector.select_largest(row, target)


def _own_rows(code: KernelCode, kernel: RowKernel) -> Iterator[tuple[StridedRow, Pointer]]:
    """Each row of this task, with the place for its results."""
    for position in code.own_units(code.sizes(kernel.rows)):
        refs = kernel.source, kernel.target
        source, target = [code.pointer(ref).at(dot(position, code.sizes(ref.strides))) for ref in refs]
        yield StridedRow(source, code.size(kernel.source.strides[-1])), target


def _running_sum(code: KernelCode, row: StridedRow, target: Pointer, length: Index) -> None:
    wide = accumulator(target.dtype)
    total = Variable(code.constant(0, IN_REGISTER[wide]))
    for i in code.range(0, length):
        total.set(total.get() + convert(row.load(i), target.dtype, wide))
        target.at(i).store(convert(total.get(), wide, dtypes.arithmetic(target.dtype)))
