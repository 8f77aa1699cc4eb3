"""Rounding a product's rows to 8 bits, as `_ops/block_rounding.py` defines it.

Each run becomes a record: its codes, its step, and a word for each of the format's groups. For a format with minimums
that word is the sum of the group's rounded values. For any other it is the integer from which the group's sums start,
which makes up for the offset in the weights' codes; if the sums wrap in 16 bits, it is one for each of the two.
"""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import F32, I8, I16, Index, Val, dot, larger, select
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.integer_dots import IntegerDot
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import CODE_WORDS, RoundingKernel, record_words
from einloom._ops.block_rounding import LARGEST_CODE, ROUNDER, RUN, SMALLEST_PEAK
from einloom._storage.block_table import WORD_BYTES, BlockFormat


class RoundedRun(NamedTuple):
    format: BlockFormat
    start: Pointer  # to words

    def later(self, runs: Index) -> RoundedRun:
        return self._replace(start=self.start.at(runs * record_words(self.format)))

    def codes(self, word: int, lanes: int) -> Val:
        """Four of them, in every lane."""
        if self.start.address.code.target.integer_dot != "sdot":
            return self.start.at(word).load().splat(lanes).viewed_as(I8)
        # That instruction can take one lane of a register, so a load serves several words.
        first = word - word % lanes
        return self.start.at(first).load(lanes).shuffle([word - first] * lanes).viewed_as(I8)

    def step(self) -> Val:
        return self.start.at(CODE_WORDS).load().convert("bitcast", F32)

    def group_word(self, group: int) -> Val:
        return self.start.at(CODE_WORDS + 1 + group).load()


def demand(kernel: RoundingKernel, target: Target, size: Resolve) -> Demand:
    rows = math.prod(map(size, kernel.rows))
    return Demand(rows, rows * kernel.depth * 12 // target.lanes(kernel.source.dtype))


def generate(code: KernelCode, kernel: RoundingKernel) -> None:
    stride = code.size(kernel.source.strides[-1])
    for position in code.own_units(code.sizes(kernel.rows)):
        source, target = [
            code.pointer(ref).at(dot(position, code.sizes(ref.strides))) for ref in (kernel.source, kernel.target)
        ]
        for run in code.range(0, kernel.depth // RUN):
            _round(source.at(run * RUN * stride).load(RUN, stride), RoundedRun(kernel.format, target).later(run))


def _round(values: Val, record: RoundedRun) -> None:
    # Compared as integers, NaN is the largest, and so reaches the result through the step.
    peak = abs(values).bits().fold(larger).convert("bitcast", F32)
    step = peak * (1 / LARGEST_CODE) + (peak - peak)  # NaN also for an infinite peak
    inverse = select(peak > SMALLEST_PEAK, LARGEST_CODE / peak, 0)
    codes = (values * inverse + ROUNDER).bits() - values.like(ROUNDER).bits()
    record.start.store_bits(codes.convert("trunc", I8))
    record.start.at(CODE_WORDS).store_bits(step)

    format_, integers = record.format, IntegerDot(values.code.target, record.format)
    for group, first in enumerate(range(0, RUN, format_.group)):
        by_byte = codes.shuffle(range(first, first + format_.group)).fold(operator.add, lanes=WORD_BYTES)
        total = by_byte.fold(operator.add)
        if integers.wraps:
            by_half_word = by_byte.shuffle([0, 2]) + by_byte.shuffle([1, 3])
            word = (by_half_word * -integers.offset).convert("trunc", I16)
        elif format_.minimum is None:
            word = total * -integers.offset + integers.start
        else:
            word = total.convert("sitofp", F32) * step
        record.start.at(CODE_WORDS + 1 + group).store_bits(word)
