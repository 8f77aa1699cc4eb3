"""Sums and products along a row, in its order. Floats are carried in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import Index, Val, Variable, dot, smaller
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, convert
from einloom._backends.cpu.kernels.functions import FUNCTIONS
from einloom._compiler.lowering.kernels import RowKernel
from einloom._compiler.lowering.terms import Ref
from einloom._integers import ceil_div
from einloom._ops.reducing import accumulator
from einloom._storage import dtypes

_NEIGHBOURS = 512  # rows that advance together where they lie side by side; their totals stay in L1
_FEWEST_NEIGHBOURS = 4
_INTERLEAVED = 4  # rows that advance together otherwise, since each step waits for the one before
_STRETCHES = 32, 16, 4, 1


class _Accumulation(NamedTuple):
    start: int
    step: Callable[..., Val]  # from the total and an element of each operand
    keeps_every_total: bool = True


RULES = {
    "cumsum": _Accumulation(0, lambda total, x: total + x),
    "cumprod": _Accumulation(1, lambda total, x: total * x),
    "prod": _Accumulation(1, lambda total, x: total * x, keeps_every_total=False),
    "scaled_sums": _Accumulation(0, lambda total, term, factor: FUNCTIONS["scale"](total, factor) + term),
}


def _side_by_side(kernel: RowKernel) -> bool:
    count = kernel.rows[-1]
    is_enough = not isinstance(count, int) or count >= _FEWEST_NEIGHBOURS
    return is_enough and kernel.source.strides[-2] == 1 and kernel.target.strides[-2] == 1


def demand(kernel: RowKernel, size: Resolve) -> Demand:
    *outer, count = rows = list(map(size, kernel.rows))
    elements = math.prod(rows) * max(size(kernel.length), 1)
    if _side_by_side(kernel):
        scratch = scratch_bytes(accumulator(kernel.target.dtype), _NEIGHBOURS)
        return Demand(math.prod(outer) * ceil_div(count, _NEIGHBOURS), elements, scratch)
    return Demand(math.prod(outer) * ceil_div(count, _INTERLEAVED), 2 * elements)


def generate(code: KernelCode, kernel: RowKernel) -> None:
    *outer, count = code.sizes(kernel.rows)
    totals = code.scratch(accumulator(kernel.target.dtype), _NEIGHBOURS) if _side_by_side(kernel) else None
    together = _INTERLEAVED if totals is None else _NEIGHBOURS
    for *position, block in code.own_units([*outer, ceil_div(count, together)]):
        first = block * together
        rows, own = _Rows(code, kernel, [*position, first]), smaller(count - first, together)
        if totals is not None:
            rows.walk_side_by_side(own, totals)
        elif (kernel.operation, kernel.source.dtype, kernel.source.strides[-1]) == ("prod", dtypes.FLOAT32, 1):
            for row in code.range(0, own):
                rows.multiply_in_stretches(row)
        else:
            for row, width in code.spans(own, [_INTERLEAVED, 1]):
                rows.walk_interleaved([row + i for i in range(width)])


class _Rows:
    """Some rows that follow each other on the last of the kernel's `rows`, numbered from `first`."""

    def __init__(self, code: KernelCode, kernel: RowKernel, first: Sequence[Index]) -> None:
        self._code, self._kernel, self._first = code, kernel, first
        self._rule, self._length = RULES[kernel.operation], code.size(kernel.length)
        self._dtype, self._wide = kernel.target.dtype, accumulator(kernel.target.dtype)

    def walk_interleaved(self, rows: Sequence[Index]) -> None:
        totals = [(row, Variable(self._start(1))) for row in rows]
        for i in self._code.range(0, self._length):
            for row, total in totals:
                total.set(self._advance(total.get(), row, i))
        if not self._rule.keeps_every_total:
            for row, total in totals:
                self._store(total.get(), row, 0)

    def walk_side_by_side(self, count: Index, totals: Pointer) -> None:
        code, widths = self._code, [self._code.target.lanes(dtypes.FLOAT32), _FEWEST_NEIGHBOURS, 1]
        for row, lanes in code.spans(count, widths):
            totals.at(row).store(self._start(lanes))
        for i in code.range(0, self._length):
            for row, lanes in code.spans(count, widths):
                totals.at(row).store(self._advance(totals.at(row).load(lanes), row, i))
        if not self._rule.keeps_every_total:
            for row, lanes in code.spans(count, widths):
                self._store(totals.at(row).load(lanes), row, 0)

    def multiply_in_stretches(self, row: Index) -> None:
        """Neighbours are multiplied first. A total for each lane would overflow on 2, 0.5, 2, 0.5 and so on."""
        total = Variable(self._start(1))
        for i, lanes in self._code.spans(self._length, _STRETCHES):
            factors = convert(self._at(self._kernel.source, row, i).load(lanes), self._dtype, self._wide)
            while factors.lanes > 1:
                factors = factors.shuffle(range(0, factors.lanes, 2)) * factors.shuffle(range(1, factors.lanes, 2))
            total.set(total.get() * factors)
        for is_finite in self._code.branches(abs(total.get()) < math.inf):
            if is_finite:
                self._store(total.get(), row, 0)
            else:  # perhaps only a stretch overflowed, after a zero
                self.walk_interleaved([row])

    def _start(self, lanes: int) -> Val:
        return self._code.constant(self._rule.start, IN_REGISTER[self._wide], lanes)

    def _advance(self, total: Val, row: Index, i: Index) -> Val:
        refs = [ref for ref in (self._kernel.source, self._kernel.factors) if ref is not None]
        elements = [self._at(ref, row, i).load(total.lanes, self._code.size(ref.strides[-2])) for ref in refs]
        total = self._rule.step(total, *[convert(element, self._dtype, self._wide) for element in elements])
        if self._rule.keeps_every_total:
            self._store(total, row, i)
        return total

    def _store(self, total: Val, row: Index, i: Index) -> None:
        self._at(self._kernel.target, row, i).store(convert(total, self._wide, dtypes.arithmetic(self._dtype)))

    def _at(self, ref: Ref, row: Index, i: Index) -> Pointer:
        position = [*self._first[:-1], self._first[-1] + row, i]
        return self._code.pointer(ref).at(dot(position, self._code.sizes(ref.strides)))
