"""A counting sort of rows by their group. It is stable, so the order of a group's sums follows from the data alone."""

from __future__ import annotations

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import I64, Index, Variable, select
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import SortKernel
from einloom._storage.dtypes import INT64


def demand(kernel: SortKernel, _: Target, size: Resolve) -> Demand:
    return Demand(1, 8 * (size(kernel.rows) + size(kernel.choices)), scratch_bytes(INT64, size(kernel.choices) + 1))


def generate(code: KernelCode, kernel: SortKernel) -> None:
    rows, count = code.size(kernel.rows), code.size(kernel.choices)
    numbers, starts, used = map(code.pointer, kernel.order)
    counters, zero = code.scratch(INT64, count + 1), code.constant(0, I64)

    def counter_of(row: Index) -> Pointer:
        group = code.pointer(kernel.groups).at(row * code.size(kernel.groups.strides[0])).load()
        return counters.at(select((group < 0) | (group >= count), count, group))

    for group in code.range(0, count + 1):
        counters.at(group).store(zero)
    for row in code.range(0, rows):
        counter = counter_of(row)
        counter.store(counter.load() + 1)

    start, used_count = Variable(zero), Variable(zero)
    for group in code.range(0, count + 1):
        members = counters.at(group).load()
        starts.at(group).store(start.get())
        counters.at(group).store(start.get())
        start.set(start.get() + members)
        for _ in code.when((members > 0) & (code.index(group) < count)):
            used_count.set(used_count.get() + 1)
            used.at(used_count.get()).store(code.index(group))
    used.store(used_count.get())

    for row in code.range(0, rows):
        counter = counter_of(row)
        place = counter.load()
        numbers.at(place).store(code.index(row))
        counter.store(place + 1)
