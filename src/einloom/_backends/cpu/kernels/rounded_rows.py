"""Rounding a product's rows to 8 bits, as `_ops/block_rounding.py` defines it.

Each run becomes a record: its codes, its step, and a word for each of the format's groups. For a format with minimums
that word is the sum of the group's rounded values. For any other it is the integer from which the group's sums start,
which makes up for the offset in the weights' codes; if the sums wrap in 16 bits, it is one for each of the two.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import F32, I8, I16, I32, Index, Val, dot, larger, select
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.integer_dots import IntegerDot
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import CODE_WORDS, RoundingKernel, record_words
from einloom._ops.block_rounding import LARGEST_CODE, ROUNDER, RUN, SMALLEST_PEAK
from einloom._storage.block_table import WORD_BYTES, BlockFormat
from einloom._storage.dtypes import FLOAT32

_RUNS_AT_ONCE = 4  # which share their divisions, and their sums across lanes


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
        for first, count in code.spans(kernel.depth // RUN, [_RUNS_AT_ONCE, 1]):
            numbers = [first + run for run in range(count)]
            runs = [source.at(number * RUN * stride).load(RUN, stride) for number in numbers]
            _round(runs, [RoundedRun(kernel.format, target).later(number) for number in numbers])


def _round(runs: Sequence[Val], records: Sequence[RoundedRun]) -> None:
    # Compared as integers, NaN is the largest, and so reaches the result through the step.
    peaks = _fold_each([abs(values).bits() for values in runs], larger).convert("bitcast", F32)
    steps = peaks * (1 / LARGEST_CODE) + (peaks - peaks)  # NaN also for an infinite peak
    inverses = select(peaks > SMALLEST_PEAK, LARGEST_CODE / peaks, 0)
    of_runs = []
    for number, (values, record) in enumerate(zip(runs, records)):
        codes = (values * inverses.lane(number) + ROUNDER).bits() - values.like(ROUNDER).bits()
        record.start.store_bits(codes.convert("trunc", I8))
        record.start.at(CODE_WORDS).store_bits(steps.lane(number))
        of_runs.append(codes)

    format_ = records[0].format
    for group, first in enumerate(range(0, RUN, format_.group)):
        words = _group_words(format_, [codes.shuffle(range(first, first + format_.group)) for codes in of_runs], steps)
        for number, record in enumerate(records):
            record.start.at(CODE_WORDS + 1 + group).store_bits(words.lane(number))


def _group_words(format_: BlockFormat, groups: Sequence[Val], steps: Val) -> Val:
    """A lane for each group of codes."""
    integers = IntegerDot(steps.code.target, format_)
    if integers.wraps:
        # The first two bytes of each word go to the even lanes, and the others to the odd ones.
        picks = [word + byte for word in range(0, format_.group, WORD_BYTES) for byte in (0, 2, 1, 3)]
        by_half_word = _fold_each([codes.shuffle(picks) for codes in groups], operator.add, lanes=2)
        words: Val = (by_half_word * -integers.offset).convert("trunc", I16).viewed_as(I32)
    elif format_.minimum is None:
        words = _fold_each(groups, operator.add) * -integers.offset + integers.start
    else:
        words = _fold_each(groups, operator.add).convert("sitofp", F32) * steps
    return words


def _fold_each(vectors: Sequence[Val], combine: Callable[[Val, Val], Val], lanes: int = 1) -> Val:
    """What `Val.fold` gives for each, side by side. Two vectors share each step for as long as there are several."""
    in_a_register = max(vectors[0].code.target.lanes(FLOAT32), len(vectors) * lanes)
    vectors = [vector.fold(combine, in_a_register) for vector in vectors]
    each = vectors[0].lanes
    while each > lanes:
        couples: list[tuple[Val, Val | None]] = list(zip(vectors[::2], vectors[1::2])) or [(vectors[0], None)]
        total = vectors[0].lanes * min(len(vectors), 2)
        lower = [lane for lane in range(total) if lane % each < each // 2]
        upper = [lane + each // 2 for lane in lower]
        vectors = [combine(a.shuffle(lower, b), a.shuffle(upper, b)) for a, b in couples]
        each //= 2
    (folded,) = vectors
    return folded
