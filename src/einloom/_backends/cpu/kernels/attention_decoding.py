"""Attention for too few rows to fill a vector, as in decoding. Vectors run along the features.

The time goes into reading K and V, so the rows of a group of heads share each load. There may be fewer heads than
threads, so the keys are cut into parts, which a second kernel merges. The cuts depend on the rows' bounds alone.
"""

from __future__ import annotations

import math
import operator
from functools import reduce

from einloom._backends.cpu.kernels.attention_blocks import block_rows
from einloom._backends.cpu.kernels.attention_operands import KEY_BLOCK, Addressing
from einloom._backends.cpu.kernels.attention_rescoring import RowRescoring
from einloom._backends.cpu.kernels.attention_scores import finish, shaped, shift_for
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
from einloom._compiler.lowering.attention_kernels import MOST_ROWS_IN_PARTS, AttentionKernel, MergeKernel
from einloom._compiler.lowering.terms import Ref
from einloom._integers import ceil_div
from einloom._storage.dtypes import DType

_KEYS_AT_ONCE = 4
_PART_STEP = 16


def few_rows(target: Target, dtype: DType) -> int:
    return min(block_rows(target, dtype) // 4, MOST_ROWS_IN_PARTS)


def rows_together(kernel: AttentionKernel, target: Target) -> int:
    """As many as the registers hold, evened out over the passes that it takes."""
    most = 4 if target.registers > 16 else 3
    static = [size for size in kernel.rows if isinstance(size, int)]
    if len(static) < len(kernel.rows) and not kernel.partials:
        return most
    rows = max(math.prod(static), 1)  # over a cache, a dynamic number of queries is nearly always one
    passes = ceil_div(rows, most)
    return ceil_div(rows, passes)


class _Row:
    """One query with its running softmax: the largest score, the sum of the weights, and the weighted values."""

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
        starts, limits = list(map(self.start, positions)), list(map(self.limit, positions))
        for row, position in zip(self._rows, positions):
            self._begin(row, position, part)
        earliest, longest = reduce(smaller, starts), reduce(larger, limits)
        part_length = ceil_div(larger(longest - earliest, 0), kernel.parts * _PART_STEP) * _PART_STEP
        keys, values = self.by_keys(kernel.k, entry), self.by_keys(kernel.v, entry)
        first_key = earliest + part * part_length
        for start, count in code.blocks(first_key, smaller(first_key + part_length, longest), KEY_BLOCK):
            self._score(keys.at(start), count, upcoming=values.at(start))
            decays = []
            for row, position, own_start, limit in zip(self._rows, positions, starts, limits):
                self._shape_scores(row, count)
                if kernel.score is not None:
                    RowRescoring(code, kernel).apply(row.scores, entry, position, start, count)
                self._apply_bias_and_segments(row, position, entry, start, count)
                highest = self._apply_bounds(row, own_start - start, limit - start, count)
                decays.append(self._weigh(row, highest, count))
            self._add_values(values.at(start), count, decays, upcoming=keys.at(start + count))
        for row, number, position in zip(self._rows, numbers, positions):
            if kernel.partials is None:
                self._store_result(row, position)
            else:
                self._store_part(row, self.locate(kernel.partials, [*entry, number, part]))

    def _begin(self, row: _Row, position: list[Index], part: Index) -> None:
        query, stride = self.locate(self.kernel.q, position), self.last_stride(self.kernel.q)
        for feature, width in self.code.spans(self.dim, [self.lanes, 1]):
            element = widened(query.at(feature * stride).load(width, stride), self.dtype)
            row.query.at(feature).store(element * self.kernel.scoring.scale)
        for feature, width in self.code.spans(self.value_dim, [self.lanes, 1]):
            row.sums.at(feature).store(self.number(0, width))
        row.peak.set(-math.inf)
        row.mass.set(0)
        if self.kernel.sinks is not None:
            for _ in self.code.when(self.code.index(part).equals(0)):
                row.peak.set(self.peak_of_sink(self.kernel.sinks, position))
                row.mass.set(1)

    def _features(self, matrix: Matrix, key: Index, feature: Index, width: int) -> Val:
        return widened(matrix.at(key, feature).start.load(width, matrix.column_stride), self.dtype)

    def _score(self, keys: Matrix, count: Index, upcoming: Matrix) -> None:
        """Each row's dot product with each key. Meanwhile the `upcoming` matrix is fetched."""
        code = self.code
        widths = fitting([max(self.lanes, _KEYS_AT_ONCE), 1], self.dim)
        for first in code.range(0, count, _KEYS_AT_ONCE):
            # Past the end, the last key is repeated.
            some_keys = [first, *[smaller(first + i, count - 1) for i in range(1, _KEYS_AT_ONCE)]]
            sums: dict[int, list[list[Variable]]] = {}  # by vector width, row and key
            for width in widths:
                sums[width] = [[Variable(self.number(0, width)) for _ in some_keys] for _ in self._rows]
            for feature, width in code.spans(self.dim, widths):
                queries = [row.query.at(feature).load(width) for row in self._rows]
                for i, key in enumerate(some_keys):
                    element = self._features(keys, key, feature, width)
                    self.prefetch(upcoming, key, feature, width)
                    for query, totals in zip(queries, sums[width]):
                        totals[i].set(fma(element, query, totals[i].get()))
            for number, row in enumerate(self._rows):
                by_width = [sum_of_each([total.get() for total in sums[width][number]]) for width in widths]
                row.scores.at(first).store(reduce(operator.add, by_width))

    def _shape_scores(self, row: _Row, count: Index) -> None:
        if not self.kernel.scoring.only_scales:
            for key in self.code.range(0, count, self.lanes):
                row.scores.at(key).store(shaped(self.kernel.scoring, row.scores.at(key).load(self.lanes)))

    def _apply_bias_and_segments(
        self, row: _Row, position: list[Index], entry: list[Index], start: Index, count: Index
    ) -> None:
        bias, segments = self.kernel.bias, self.kernel.segments
        if bias is None and segments is None:
            return
        for key, width in self.code.spans(count, [self.lanes, 1]):
            scores = row.scores.at(key).load(width)
            if bias is not None:
                scores = self.biased(scores, self._along_keys(bias, [*position, start + key], width))
            if segments is not None:
                of_keys = self._along_keys(segments.of_keys, [*entry, start + key], width)
                of_query = self.locate(segments.of_queries, position).load()
                scores = select(of_keys.equals(of_query), scores, -math.inf)
            row.scores.at(key).store(scores)

    def _along_keys(self, ref: Ref, position: list[Index], width: int) -> Val:
        return self.locate(ref, position).load(width, self.last_stride(ref))

    def _apply_bounds(self, row: _Row, start: Index, limit: Index, count: Index) -> Variable:
        """Hide the block's keys outside `[start, limit)`, and the spare lanes. Gives the highest score in each lane."""
        code, lanes = self.code, self.lanes
        first, stop = (code.index(smaller(larger(edge, 0), count)).convert("trunc", I32) for edge in (start, limit))
        highest = Variable(self.number(-math.inf, lanes))
        for key in code.range(0, count, lanes):
            keys = code.lane_numbers(lanes).convert("trunc", I32) + code.index(key).convert("trunc", I32)
            seen = keys < stop if self.kernel.start is None else (keys >= first) & (keys < stop)
            scores = select(seen, row.scores.at(key).load(lanes), -math.inf)
            row.scores.at(key).store(scores)
            highest.set(larger(scores, highest.get()))
        return highest

    def _weigh(self, row: _Row, highest: Variable, count: Index) -> Val:
        """Turn a row's scores into weights. Gives the factor for what earlier blocks have added up."""
        before = row.peak.get()
        row.peak.set(larger(highest.get().fold(larger), before))
        shift = shift_for(row.peak.get())
        added = Variable(self.number(0, self.lanes))
        for key in self.code.range(0, count, self.lanes):
            weights = exp_of_negative(row.scores.at(key).load(self.lanes) - shift)
            row.scores.at(key).store(weights)
            added.set(added.get() + weights)
        decay = exp_of_negative(before - shift)
        row.mass.set(fma(row.mass.get(), decay, added.get().fold(operator.add)))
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
        kernel = self.kernel
        factor, logsumexp = finish(row.peak.get(), row.mass.get())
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


def sum_of_each(vectors: list[Val]) -> Val:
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
    if rows > few_rows(target, kernel.output.dtype):
        return Demand(units=0, cost=0)
    units = math.prod(map(size, kernel.shared)) * rows
    return Demand(units, cost=units * kernel.parts * (size(kernel.value_dim) // 8 + 8))


def generate_merging(code: KernelCode, kernel: MergeKernel) -> None:
    """Bring each part's sums to the highest peak of all, add them in order, and divide by the whole mass."""
    rows, value_dim = code.sizes(kernel.rows), code.size(kernel.value_dim)
    grid = [*code.sizes(kernel.shared), product(rows)]
    *partials_strides, part_stride, _ = code.sizes(kernel.partials.strides)
    *output_strides, feature_stride = code.sizes(kernel.output.strides)
    for position in code.own_units(grid):
        *entry, row = position
        parts = code.pointer(kernel.partials).at(dot(position, partials_strides))
        peaks = parts.at(value_dim).load(kernel.parts, part_stride)
        masses = parts.at(value_dim + 1).load(kernel.parts, part_stride)
        weights = exp_of_negative(peaks - shift_for(peaks.fold(larger)))
        factor, _ = finish(peaks.fold(larger), (weights * masses).fold(operator.add))
        output = code.pointer(kernel.output).at(dot(entry + unravel(row, rows), output_strides))
        for feature, width in code.spans(value_dim, [code.target.lanes(parts.dtype), 1]):
            terms = [parts.at(i * part_stride + feature).load(width) * weights.lane(i) for i in range(kernel.parts)]
            output.at(feature * feature_stride).store(reduce(operator.add, terms) * factor, feature_stride)
