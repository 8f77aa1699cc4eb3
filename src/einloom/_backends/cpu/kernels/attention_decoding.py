"""Attention for too few rows to fill a vector, as in decoding. Vectors run along the features.

The time goes into reading K and V, so the rows of a group of heads share each load. There may be fewer heads than
threads, so the keys are cut into parts, which a second kernel merges. The cuts depend on the rows' limits alone.
"""

from __future__ import annotations

import math
from functools import reduce

from einloom._backends.cpu.kernels.attention_blocks import KEY_BLOCK, Addressing, block_rows, finish, shift_for
from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import (
    I32,
    Index,
    Val,
    Variable,
    dot,
    fitting,
    larger,
    product,
    select,
    smaller,
    unravel,
)
from einloom._backends.cpu.kernels.elements import Pointer, widened
from einloom._backends.cpu.kernels.functions import exp_of_negative, fma
from einloom._backends.cpu.kernels.tiles import Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import MOST_ROWS_IN_PARTS, AttentionKernel, MergeKernel
from einloom._integers import ceil_div
from einloom._storage.dtypes import DType

_KEYS_AT_ONCE = 4
_PART_STEP = 16


def few_rows(target: Target, dtype: DType) -> int:
    return min(block_rows(target, dtype) // 4, MOST_ROWS_IN_PARTS)


def rows_together(kernel: AttentionKernel, target: Target) -> int:
    """Over a cache, a dynamic number of queries is nearly always one."""
    most, static = 4 if target.registers > 16 else 3, [size for size in kernel.rows if isinstance(size, int)]
    rows = max(math.prod(static), 1) if kernel.partials or len(static) == len(kernel.rows) else most
    passes = ceil_div(rows, most)
    return ceil_div(rows, passes)


class _Row:
    def __init__(self, owner: Addressing) -> None:
        code, dtype = owner.code, owner.dtype
        self.query, self.sums = code.scratch(dtype, owner.dim), code.scratch(dtype, owner.value_dim)
        self.scores = code.scratch(dtype, KEY_BLOCK + owner.lanes)
        self.peak, self.mass = Variable(owner.number(0)), Variable(owner.number(0))


class FewRows(Addressing):
    """Spare rows repeat the last."""

    def __init__(self, code: KernelCode, kernel: AttentionKernel) -> None:
        super().__init__(code, kernel)
        self.height = rows_together(kernel, code.target)
        self._rows = [_Row(self) for _ in range(self.height)]

    def attend(self, entry: list[Index], first: Index, part: Index) -> None:
        code, kernel = self.code, self.kernel
        numbers = [smaller(first + i, product(code.sizes(kernel.rows)) - 1) for i in range(self.height)]
        positions = [self.row_position(entry, number) for number in numbers]
        limits = [self.limit(position) for position in positions]
        for row, position in zip(self._rows, positions):
            self._begin(row, position)
        longest = reduce(larger, limits)
        length = ceil_div(longest, kernel.parts * _PART_STEP) * _PART_STEP
        keys, values = self.by_keys(kernel.k, entry), self.by_keys(kernel.v, entry)
        for start, count in code.blocks(part * length, smaller((part + 1) * length, longest), KEY_BLOCK):
            self._score(keys.at(start), count, values.at(start))
            decays = [self._weigh(*own, entry, start, count) for own in zip(self._rows, positions, limits)]
            self._add_values(values.at(start), count, decays, keys.at(start + count))
        for row, number, position in zip(self._rows, numbers, positions):
            if kernel.partials is None:
                self._store_result(row, position)
            else:
                self._store_part(row, self.locate(kernel.partials, [*entry, number, part]))

    def _begin(self, row: _Row, position: list[Index]) -> None:
        query, stride = self.locate(self.kernel.q, position), self.last_stride(self.kernel.q)
        for feature, width in self.code.spans(self.dim, [self.lanes, 1]):
            element = widened(query.at(feature * stride).load(width, stride), self.dtype)
            row.query.at(feature).store(element * self.kernel.scale)
        for feature, width in self.code.spans(self.value_dim, [self.lanes, 1]):
            row.sums.at(feature).store(self.number(0, width))
        row.peak.set(-math.inf)
        row.mass.set(0)

    def _features(self, matrix: Matrix, key: Index, feature: Index, width: int) -> Val:
        return widened(matrix.at(key, feature).start.load(width, matrix.column_stride), self.dtype)

    def _score(self, keys: Matrix, count: Index, upcoming: Matrix) -> None:
        code, lanes = self.code, max(self.lanes, _KEYS_AT_ONCE)
        for first in code.range(0, count, _KEYS_AT_ONCE):
            own = [smaller(first + i, count - 1) if i else first for i in range(_KEYS_AT_ONCE)]
            sums: dict[int, list[list[Variable]]] = {}
            for width in fitting([lanes, 1], self.dim):
                sums[width] = [[Variable(self.number(0, width)) for _ in own] for _ in self._rows]
            for feature, width in code.spans(self.dim, list(sums)):
                queries = [row.query.at(feature).load(width) for row in self._rows]
                for i, key in enumerate(own):
                    element = self._features(keys, key, feature, width)
                    self.prefetch(upcoming, key, feature, width)
                    for query, totals in zip(queries, sums[width]):
                        totals[i].set(fma(element, query, totals[i].get()))
            for number, row in enumerate(self._rows):
                parts = [_sum_of_each([total.get() for total in totals[number]]) for totals in sums.values()]
                row.scores.at(first).store(reduce(lambda a, b: a + b, parts))

    def _weigh(
        self, row: _Row, position: list[Index], limit: Index, entry: list[Index], start: Index, count: Index
    ) -> Val:
        """Turn a row's scores into weights. Gives the factor for what earlier blocks have added up."""
        code, kernel, lanes = self.code, self.kernel, self.lanes
        for key, width in code.spans(count, [lanes, 1]) if kernel.bias or kernel.segments else ():
            scores = row.scores.at(key).load(width)
            if kernel.bias is not None:
                bias = self.locate(kernel.bias, [*position, start + key]).load(width, self.last_stride(kernel.bias))
                scores = self.biased(scores, bias)
            if kernel.segments is not None:
                own, others = kernel.segments
                theirs = self.locate(others, [*entry, start + key]).load(width, self.last_stride(others))
                scores = select(theirs.equals(self.locate(own, position).load()), scores, -math.inf)
            row.scores.at(key).store(scores)
        visible = code.index(smaller(larger(limit - start, 0), count)).convert("trunc", I32)
        highest = Variable(self.number(-math.inf, lanes))
        for key in code.range(0, count, lanes):
            keys = code.lane_numbers(lanes).convert("trunc", I32) + code.index(key).convert("trunc", I32)
            scores = select(keys < visible, row.scores.at(key).load(lanes), -math.inf)
            row.scores.at(key).store(scores)
            highest.set(larger(scores, highest.get()))
        before = row.peak.get()
        row.peak.set(larger(highest.get().fold(larger), before))
        shift, added = shift_for(row.peak.get()), Variable(self.number(0, lanes))
        for key in code.range(0, count, lanes):
            weights = exp_of_negative(row.scores.at(key).load(lanes) - shift)
            row.scores.at(key).store(weights)
            added.set(added.get() + weights)
        decay = exp_of_negative(before - shift)
        row.mass.set(fma(row.mass.get(), decay, added.get().fold(lambda a, b: a + b)))
        return decay

    def _add_values(self, values: Matrix, count: Index, decays: list[Val], upcoming: Matrix) -> None:
        widths = [4 * self.lanes, 2 * self.lanes, self.lanes, 1]
        for feature, width in self.code.spans(self.value_dim, fitting(widths, self.value_dim)):
            sums = [Variable(row.sums.at(feature).load(width) * decay) for row, decay in zip(self._rows, decays)]
            for key in self.code.range(0, count):
                element = self._features(values, key, feature, width)
                self.prefetch(upcoming, key, feature, width)
                for row, total in zip(self._rows, sums):
                    total.set(fma(element, row.scores.at(key).load(), total.get()))
            for row, total in zip(self._rows, sums):
                row.sums.at(feature).store(total.get())

    def _store_result(self, row: _Row, position: list[Index]) -> None:
        kernel, (factor, logsumexp) = self.kernel, finish(row.peak.get(), row.mass.get())
        output, stride = self.locate(kernel.output, position), self.last_stride(kernel.output)
        for feature, width in self.code.spans(self.value_dim, [self.lanes, 1]):
            output.at(feature * stride).store(row.sums.at(feature).load(width) * factor, stride)
        if kernel.logsumexp is not None:
            self.locate(kernel.logsumexp, position).store(logsumexp)

    def _store_part(self, row: _Row, target: Pointer) -> None:
        for feature, width in self.code.spans(self.value_dim, [self.lanes, 1]):
            target.at(feature).store(row.sums.at(feature).load(width))
        target.at(self.value_dim).store(row.peak.get())
        target.at(self.value_dim + 1).store(row.mass.get())


def _sum_of_each(vectors: list[Val]) -> Val:
    """A lane for each vector. Adding neighbours across two vectors at a time keeps the lanes full."""
    count = len(vectors)
    if vectors[0].lanes == 1:
        return vectors[0].code.vector(vectors)

    def neighbours(a: Val, b: Val | None = None) -> Val:
        lanes = a.lanes if b is None else 2 * a.lanes
        return a.shuffle(range(0, lanes, 2), b) + a.shuffle(range(1, lanes, 2), b)

    while len(vectors) > 1:
        vectors = [neighbours(a, b) for a, b in zip(vectors[::2], vectors[1::2])]
    while vectors[0].lanes > count:
        vectors = [neighbours(vectors[0])]
    return vectors[0]


def merging_demand(kernel: MergeKernel, target: Target, size: Resolve) -> Demand:
    rows = math.prod(map(size, kernel.rows))
    units = math.prod(map(size, kernel.shared)) * rows if rows <= few_rows(target, kernel.output.dtype) else 0
    return Demand(units, units * kernel.parts * (size(kernel.value_dim) // 8 + 8))


def generate_merging(code: KernelCode, kernel: MergeKernel) -> None:
    rows, value_dim = code.sizes(kernel.rows), code.size(kernel.value_dim)
    grid, (*strides, step, _) = [*code.sizes(kernel.shared), product(rows)], code.sizes(kernel.partials.strides)
    *output_strides, stride = code.sizes(kernel.output.strides)
    for unit in code.range(*code.share(product(grid))):
        *entry, row = position = unravel(unit, grid)
        parts = code.pointer(kernel.partials).at(dot(position, strides))
        peaks, masses = [parts.at(value_dim + i).load(kernel.parts, step) for i in range(2)]
        weights = exp_of_negative(peaks - shift_for(peaks.fold(larger)))
        factor = finish(peaks.fold(larger), (weights * masses).fold(lambda a, b: a + b))[0]
        output = code.pointer(kernel.output).at(dot(entry + unravel(row, rows), output_strides))
        for feature, width in code.spans(value_dim, [code.target.lanes(parts.dtype), 1]):
            terms = [parts.at(i * step + feature).load(width) * weights.lane(i) for i in range(kernel.parts)]
            output.at(feature * stride).store(reduce(lambda a, b: a + b, terms) * factor, stride)
