"""Kernels that walk each row in order: running sums, and finding the largest elements."""

from __future__ import annotations

import math
from collections.abc import Callable

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import I1, Index, Val, Variable, dot, select
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, convert
from einloom._backends.cpu.kernels.functions import FUNCTIONS
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import RowKernel
from einloom._ops.reducing import accumulator
from einloom._storage import dtypes


def demand(kernel: RowKernel, _: Target, size: Resolve) -> Demand:
    rows, count = math.prod(map(size, kernel.rows)), size(kernel.results)
    return Demand(rows if count else 0, rows * size(kernel.length) * 4)


def generate(code: KernelCode, kernel: RowKernel) -> None:
    rows, length = code.sizes(kernel.rows), code.size(kernel.length)
    for position in code.own_units(rows):
        source, target = [code.pointer(ref).at(dot(position, code.sizes(ref.strides))) for ref in kernel[-2:]]
        stride = code.size(kernel.source.strides[-1])

        def element(i: Index, source: Pointer = source, stride: Index = stride) -> Val:
            return source.at(i * stride).load()

        if kernel.operation == "cumsum":
            _running_sum(code, element, target, length)
        else:
            _Heap(code, element, target).select_largest(length, code.size(kernel.results))


def _running_sum(code: KernelCode, element: Callable[[Index], Val], target: Pointer, length: Index) -> None:
    wide = accumulator(target.dtype)
    total = Variable(code.constant(0, IN_REGISTER[wide]))
    for i in code.range(0, length):
        total.set(total.get() + convert(element(i), target.dtype, wide))
        target.at(i).store(convert(total.get(), wide, dtypes.arithmetic(target.dtype)))


class _Heap:
    """Indices in the result's own memory, with the worst candidate on top."""

    def __init__(self, code: KernelCode, element: Callable[[Index], Val], indices: Pointer) -> None:
        self._code, self._element, self._indices = code, element, indices

    def select_largest(self, length: Index, count: Index) -> None:
        code, indices = self._code, self._indices
        for i in code.range(0, count):
            indices.at(i).store(code.index(i))
        for i in code.range(0, count // 2):
            self._sink(count // 2 - 1 - i, count)
        for i in code.range(count, length):
            for _ in code.when(self._worse(indices.load(), code.index(i))):
                indices.store(code.index(i))
                self._sink(0, count)
        for i in code.range(1, count):
            self._swap(0, count - i)
            self._sink(0, count - i)

    def _worse(self, i: Val, j: Val) -> Val:
        def below(a: Val, b: Val) -> Val:
            result: Val = FUNCTIONS["less"](a, b) | (a.equals(a) & b.differs(b))
            return result

        a, b = self._element(i), self._element(j)
        result: Val = below(a, b) | (~below(b, a) & (i > j))
        return result

    def _swap(self, i: Index, j: Index) -> None:
        first, second = self._indices.at(i), self._indices.at(j)
        a, b = first.load(), second.load()
        first.store(b)
        second.store(a)

    def _sink(self, start: Index, size: Index) -> None:
        code, indices = self._code, self._indices
        node, sinking = Variable(code.index(start)), Variable(code.constant(1, I1))
        for _ in code.repeat_while(lambda: sinking.get() & (node.get() * 2 + 1 < size)):
            left = node.get() * 2 + 1
            right = select(left + 1 < size, left + 1, left)
            child = select(self._worse(indices.at(right).load(), indices.at(left).load()), right, left)
            sinking.set(self._worse(indices.at(child).load(), indices.at(node.get()).load()))
            for _ in code.when(sinking.get()):
                self._swap(node.get(), child)
            node.set(child)
