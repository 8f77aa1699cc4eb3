"""Where the operands of attention over whole sequences lie, for each of its kernels."""

from __future__ import annotations

import math
from typing import Any

from einloom._backends.cpu.kernels.attention_scores import peak_of_sink
from einloom._backends.cpu.kernels.calling import KernelCode
from einloom._backends.cpu.kernels.code import (
    I1,
    Index,
    Val,
    dot,
    is_static,
    larger,
    select,
    smaller,
    unravel,
)
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, widened
from einloom._backends.cpu.kernels.tiles import CACHE_LINE, Matrix
from einloom._compiler.lowering.attention_kernels import AttentionKernel
from einloom._compiler.lowering.terms import Ref

KEY_BLOCK = 144


class Addressing:
    """Where operands lie. An `entry` is a position in the shared axes, and a row's `position` adds the row's axes."""

    def __init__(self, code: KernelCode, kernel: AttentionKernel) -> None:
        self.code, self.kernel, self.dtype = code, kernel, kernel.dtype
        self.keys, self.dim, self.value_dim = code.sizes([kernel.keys, kernel.dim, kernel.value_dim])
        self.lanes = code.target.lanes(kernel.dtype)

    def number(self, value: float, lanes: int = 1) -> Val:
        return self.code.constant(value, IN_REGISTER[self.dtype], lanes)

    def last_stride(self, ref: Ref) -> Index:
        return self.code.size(ref.strides[-1])

    def locate(self, ref: Ref, position: list[Index]) -> Pointer:
        return self.code.pointer(ref).at(dot(position, self.code.sizes(ref.strides)))

    def row_position(self, entry: list[Index], row: Index) -> list[Index]:
        return entry + unravel(row, self.code.sizes(self.kernel.rows))

    def by_keys(self, ref: Ref, entry: list[Index]) -> Matrix:
        return Matrix(self.locate(ref, entry), *self.code.sizes(ref.strides[-2:]))

    def limit(self, position: list[Index]) -> Any:
        """How many of the first keys a row may see."""
        return larger(smaller(self.locate(self.kernel.limit, position).load(), self.keys), 0)

    def start(self, position: list[Index]) -> Any:
        """The first key that a row may see."""
        if self.kernel.start is None:
            return 0
        return larger(smaller(self.locate(self.kernel.start, position).load(), self.keys), 0)

    def peak_of_sink(self, sinks: Ref, position: list[Index]) -> Any:
        return peak_of_sink(widened(self.locate(sinks, position).load(), self.dtype))

    def prefetch(self, matrix: Matrix, key: Index, feature: Index, width: Index) -> None:
        if isinstance(width, int) and width >= self.lanes and is_static(matrix.column_stride, 1):
            for offset in range(0, width, CACHE_LINE // matrix.start.dtype.itemsize):
                matrix.at(key, feature + offset).start.prefetch(level=2)

    def biased(self, scores: Val, bias: Val) -> Any:
        return select(bias, scores, -math.inf) if bias.kind == I1 else scores + widened(bias, self.dtype)
