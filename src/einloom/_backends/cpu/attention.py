"""Attention that never stores the score matrix.

Vectors run across a block of query rows, so the softmax needs no sums within a vector, and K and V are the broadcast
side of the register tile: they are read where they lie, whatever their strides. When there are too few rows to fill
a vector, as in decoding, each row takes dot products along the features instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from einloom._backends.cpu.calling import Demand, KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.code import (
    I1,
    Index,
    Val,
    Variable,
    ceil_divide,
    dot,
    larger,
    product,
    select,
    smaller,
    unravel,
)
from einloom._backends.cpu.elements import IN_REGISTER, Pointer, decode, widened
from einloom._backends.cpu.functions import FUNCTIONS, exp_of_negative, fma
from einloom._backends.cpu.target import Target
from einloom._backends.cpu.tiles import Matrix, Tile, pack_lines
from einloom._ir.dtypes import INT64, DType
from einloom._lowering.kernels import AttentionKernel, Ref

KEY_BLOCK = 96


def block_rows(target: Target, dtype: DType) -> int:
    return max(target.panel_width(dtype), 32)


def _few_rows(target: Target, dtype: DType) -> int:
    return block_rows(target, dtype) // 4


def block_scratch(kernel: AttentionKernel, target: Target, size: Resolve, buffers: int) -> int:
    """Room for `buffers` matrices of a block's rows by keys or features, and for the tables of a `RowBlock`."""
    rows = block_rows(target, kernel.dtype)
    side = max(size(kernel.dim), size(kernel.value_dim), KEY_BLOCK) + 2 * rows
    return scratch_bytes(kernel.dtype, *[rows * side] * buffers) + scratch_bytes(INT64, *[rows] * 16)


def demand(kernel: AttentionKernel, target: Target, size: Resolve) -> Demand:
    entries, rows = math.prod(map(size, kernel.shared)), math.prod(map(size, kernel.rows))
    units = rows if rows <= _few_rows(target, kernel.dtype) else -(-rows // block_rows(target, kernel.dtype))
    cost = entries * (rows + 2) * (size(kernel.keys) + 8) * (size(kernel.dim) + size(kernel.value_dim) + 32) // 8
    return Demand(entries * units, cost, block_scratch(kernel, target, size, 4))


def generate(code: KernelCode, kernel: AttentionKernel) -> None:
    shared, rows = code.sizes(kernel.shared), product(code.sizes(kernel.rows))
    tiled, single = _Tiled(code, kernel), _SingleRow(code, kernel)
    for few in code.branches(rows <= _few_rows(code.target, kernel.dtype)):
        grid = [*shared, rows if few else ceil_divide(rows, tiled.height)]
        for unit in code.range(*code.share(product(grid))):
            *entry, index = unravel(unit, grid)
            if few:
                single.attend(entry, index)
            else:
                # The last rows see the most keys; doing them first leaves short tasks for the end.
                tiled.attend(entry, (grid[-1] - 1 - index) * tiled.height)


class Addressing:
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
        return larger(smaller(self.locate(self.kernel.limit, position).load(), self.keys), 0)

    def biased(self, scores: Val, bias: Val) -> Any:
        return select(bias, scores, -math.inf) if bias.kind == I1 else scores + widened(bias, self.dtype)

    def finish(self, peak: Val, mass: Val) -> tuple[Val, Val]:
        """What to multiply a row's sum by, and its logsumexp. A row that saw nothing gives zeros."""
        mass = select(mass.equals(0), 1, mass)
        return 1 / mass, finite(peak) + FUNCTIONS["log"](mass)


def finite(peak: Val) -> Any:
    return select(abs(peak) < math.inf, peak, 0)


class RowBlock(Addressing):
    """A block of query rows as the lanes of `[keys or features, height]` matrices. Spare lanes see no keys."""

    def __init__(self, code: KernelCode, kernel: AttentionKernel) -> None:
        super().__init__(code, kernel)
        self.height, self.width = block_rows(code.target, self.dtype), code.target.panel_width(self.dtype)
        self.tile = code.target.tile_rows
        self._limits, self._segments = code.scratch(INT64, self.height), code.scratch(INT64, self.height)
        self._visible = code.scratch(self.dtype, self.height)
        self._bias_rows = code.scratch(INT64, self.height)
        self.queries, self.scores = self.matrix(self.dim), self.matrix(KEY_BLOCK)

    def matrix(self, rows: Index) -> Matrix:
        return Matrix(self.code.scratch(self.dtype, (rows + self.tile) * self.height), self.height, 1)

    def begin(self, entry: list[Index], first: Index) -> None:
        code, kernel = self.code, self.kernel
        self.entry, self.first = entry, first
        self.count = smaller(product(code.sizes(kernel.rows)) - first, self.height)
        shortest, longest = Variable(code.index(self.keys)), Variable(code.index(0))
        for lane in code.range(0, self.height):
            position = self.position(lane)
            limit = select(lane < self.count, self.limit(position), 0)
            self._limits.at(lane).store(limit)
            shortest.set(smaller(shortest.get(), limit))
            longest.set(larger(longest.get(), limit))
            if kernel.segments is not None:
                self._segments.at(lane).store(self.locate(kernel.segments[0], position).load())
            if kernel.bias is not None:
                self._bias_rows.at(lane).store(code.index(dot(position, code.sizes(kernel.bias.strides))))
        self._shortest, self._longest = shortest.get(), longest.get()
        self.gather(kernel.q, self.queries, self.dim)
        for place in self.vectors(self.queries, self.dim):
            place.store(place.load(self.lanes) * kernel.scale)

    def position(self, lane: Index) -> list[Index]:
        return self.row_position(self.entry, self.first + smaller(lane, self.count - 1))

    def gather(self, ref: Ref, target: Matrix, features: Index) -> None:
        def line(lane: Index) -> Pointer:
            return self.locate(ref, self.position(lane))

        pack_lines(self.code, target.start, self.height, line, features, self.last_stride(ref))

    def scatter(self, source: Matrix, factors: Pointer | None, ref: Ref, features: Index) -> None:
        """Write each lane, times its factor or else the scale, to its row."""
        stride = self.last_stride(ref)
        for lane in self.code.range(0, self.count):
            row = self.locate(ref, self.position(lane))
            factor = self.kernel.scale if factors is None else factors.at(lane).load()
            for feature, width in self.code.spans(features, [self.lanes, 1]):
                row.at(feature * stride).store(source.at(feature, lane).start.load(width, self.height) * factor, stride)

    def vectors(self, matrix: Matrix, rows: Index) -> Iterator[Pointer]:
        for offset in self.code.range(0, rows * self.height, self.lanes):
            yield matrix.start.at(offset)

    def multiply(self, left: Matrix, rows: Index, depth: Index, right: Matrix, result: Matrix, *, add: bool) -> None:
        """`result[:rows] (+)= left[:rows, :depth] @ right[:depth]`."""
        for row, valid in self.code.blocks(0, rows, self.tile):
            for lane in self.code.range(0, self.height, self.width):
                panel, target = right.at(0, lane).start, result.at(row, lane)
                Tile(left.at(row), self.tile, valid, [panel], self.height, depth, target, add).multiply(self.code)

    def key_blocks(self) -> Iterator[tuple[Index, Index]]:
        """Each block of keys that some row sees, with its masked scores in `self.scores`."""
        keys = self.by_keys(self.kernel.k, self.entry)
        for start, count in self.code.blocks(*self._keys_in_reach(), KEY_BLOCK):
            self.multiply(keys.at(start), count, self.dim, self.queries, self.scores, add=False)
            self._mask(start, count)
            yield start, count

    def _key_segments(self, key: Index, lanes: int = 1) -> Val:
        assert self.kernel.segments is not None
        of_keys = self.kernel.segments[1]
        return self.locate(of_keys, [*self.entry, key]).load(lanes, self.last_stride(of_keys))

    def _keys_in_reach(self) -> tuple[Index, Index]:
        """With segments, only from the first key to the last whose segment lies between those of the rows."""
        if self.kernel.segments is None:
            return 0, self._longest
        code, own = self.code, self._segments.load(self.height)
        lowest, highest = own.fold(smaller), own.fold(larger)
        first, stop = Variable(code.index(self._longest)), Variable(code.index(0))
        for key, width in code.spans(self._longest, [8, 1]):
            segments = self._key_segments(key, width)
            inside, keys = (segments >= lowest) & (segments <= highest), code.lane_numbers(width) + key
            for _ in code.when(inside.fold(lambda a, b: a | b)):
                first.set(smaller(first.get(), select(inside, keys, self._longest).fold(smaller)))
                stop.set(select(inside, keys + 1, 0).fold(larger))
        return first.get(), stop.get()

    def _mask(self, start: Index, count: Index) -> None:
        code, kernel, lanes = self.code, self.kernel, self.lanes
        plain = kernel.bias is None and kernel.segments is None
        # Limits relative to the block are small, so they compare exactly as floats, in one vector.
        for lane in code.range(0, self.height, lanes):
            visible = smaller(larger(self._limits.at(lane).load(lanes) - start, 0), KEY_BLOCK)
            self._visible.at(lane).store(visible.convert("trunc", "i32").convert("sitofp", IN_REGISTER[self.dtype]))
        for key in code.range(larger(self._shortest - start, 0) if plain else 0, count):
            for lane in code.range(0, self.height, lanes):
                place = self.scores.at(key, lane).start
                scores = place.load(lanes)
                if kernel.bias is not None:
                    column = code.pointer(kernel.bias).at((start + key) * self.last_stride(kernel.bias))
                    rows = [column.at(self._bias_rows.at(lane + i).load()) for i in range(lanes)]
                    bits = code.vector([row.load_bits() for row in rows])
                    scores = self.biased(scores, decode(bits, kernel.bias.dtype))
                seen = code.index(key).convert("sitofp", scores.kind) < self._visible.at(lane).load(lanes)
                if kernel.segments is not None:
                    seen &= self._segments.at(lane).load(lanes).equals(self._key_segments(start + key))
                place.store(select(seen, scores, -math.inf))


class _Tiled(RowBlock):
    def __init__(self, code: KernelCode, kernel: AttentionKernel) -> None:
        super().__init__(code, kernel)
        self._sums = self.matrix(self.value_dim)
        self._peaks, self._masses = code.scratch(self.dtype, self.height), code.scratch(self.dtype, self.height)

    def attend(self, entry: list[Index], first: Index) -> None:
        code, kernel = self.code, self.kernel
        self.begin(entry, first)
        self._peaks.store(self.number(-math.inf, self.height))
        self._masses.store(self.number(0, self.height))
        for place in self.vectors(self._sums, self.value_dim + self.tile):
            place.store(self.number(0, self.lanes))
        values = self.by_keys(kernel.v, entry)
        for start, count in self.key_blocks():
            for lane in code.range(0, self.height, 2 * self.lanes):
                self._update_softmax(lane, 2 * self.lanes, count)
            self.multiply(values.at(start).transposed, self.value_dim, count, self.scores, self._sums, add=True)
        for lane in code.range(0, self.height, self.lanes):
            peaks, masses = self._peaks.at(lane), self._masses.at(lane)
            for place, value in zip((masses, peaks), self.finish(peaks.load(self.lanes), masses.load(self.lanes))):
                place.store(value)
        self.scatter(self._sums, self._masses, kernel.output, self.value_dim)
        if kernel.logsumexp is not None:
            for lane in code.range(0, self.count):
                self.locate(kernel.logsumexp, self.position(lane)).store(self._peaks.at(lane).load())

    def _update_softmax(self, lane: Index, lanes: int, count: Index) -> None:
        """Turn the block's scores into weights, and rescale what earlier blocks gave to the new maximum."""
        code, before = self.code, self._peaks.at(lane).load(lanes)
        peak, mass = Variable(before), Variable(self.number(0, lanes))
        for key in code.range(0, count):
            peak.set(larger(self.scores.at(key, lane).start.load(lanes), peak.get()))
        shift = select(peak.get() > -math.inf, peak.get(), 0)
        for key in code.range(0, count):
            place = self.scores.at(key, lane).start
            weights = exp_of_negative(place.load(lanes) - shift)
            place.store(weights)
            mass.set(mass.get() + weights)
        decay = exp_of_negative(before - shift)
        self._peaks.at(lane).store(peak.get())
        self._masses.at(lane).store(fma(self._masses.at(lane).load(lanes), decay, mass.get()))
        for feature in code.range(0, self.value_dim):
            place = self._sums.at(feature, lane).start
            place.store(place.load(lanes) * decay)


class _SingleRow(Addressing):
    def __init__(self, code: KernelCode, kernel: AttentionKernel) -> None:
        super().__init__(code, kernel)
        self._query, self._sums = code.scratch(self.dtype, self.dim), code.scratch(self.dtype, self.value_dim)
        self._scores = code.scratch(self.dtype, KEY_BLOCK + self.lanes)

    def attend(self, entry: list[Index], row: Index) -> None:
        code, kernel, lanes = self.code, self.kernel, self.lanes
        position = self.row_position(entry, row)
        query, stride = self.locate(kernel.q, position), self.last_stride(kernel.q)
        for feature, width in code.spans(self.dim, [lanes, 1]):
            self._query.at(feature).store(
                widened(query.at(feature * stride).load(width, stride), self.dtype) * kernel.scale
            )
        for feature, width in code.spans(self.value_dim, [lanes, 1]):
            self._sums.at(feature).store(self.number(0, width))
        peak, mass = Variable(self.number(-math.inf)), Variable(self.number(0))
        for start, count in code.blocks(0, self.limit(position), KEY_BLOCK):
            before = peak.get()
            for key in code.range(0, count):
                score = self._score(position, entry, start + key)
                self._scores.at(key).store(score)
                peak.set(larger(score, peak.get()))
            self._scores.at(count).store(self.number(-math.inf, lanes))
            shift, added = select(peak.get() > -math.inf, peak.get(), 0), Variable(self.number(0, lanes))
            for key in code.range(0, count, lanes):
                weights = exp_of_negative(self._scores.at(key).load(lanes) - shift)
                self._scores.at(key).store(weights)
                added.set(added.get() + weights)
            decay = exp_of_negative(before - shift)
            mass.set(fma(mass.get(), decay, added.get().fold(lambda a, b: a + b)))
            self._add_values(self.by_keys(kernel.v, entry).at(start), count, decay)
        factor, logsumexp = self.finish(peak.get(), mass.get())
        output, stride = self.locate(kernel.output, position), self.last_stride(kernel.output)
        for feature, width in code.spans(self.value_dim, [lanes, 1]):
            output.at(feature * stride).store(self._sums.at(feature).load(width) * factor, stride)
        if kernel.logsumexp is not None:
            self.locate(kernel.logsumexp, position).store(logsumexp)

    def _score(self, position: list[Index], entry: list[Index], key: Index) -> Any:
        kernel, features = self.kernel, self.by_keys(self.kernel.k, entry).at(key)
        sums: dict[int, Variable] = {
            width: Variable(self.number(0, width)) for width in (4 * self.lanes, self.lanes, 1)
        }
        used = set()
        for feature, width in self.code.spans(self.dim, list(sums)):
            element = widened(features.at(0, feature).start.load(width, features.column_stride), self.dtype)
            sums[width].set(fma(element, self._query.at(feature).load(width), sums[width].get()))
            used.add(width)
        score = self.number(0)
        for width in sorted(used):
            score = score + sums[width].get().fold(lambda a, b: a + b)
        if kernel.bias is not None:
            score = self.biased(score, self.locate(kernel.bias, [*position, key]).load())
        if kernel.segments is not None:
            own, other = self.locate(kernel.segments[0], position), self.locate(kernel.segments[1], [*entry, key])
            score = select(own.load().equals(other.load()), score, -math.inf)
        return score

    def _add_values(self, values: Matrix, count: Index, decay: Val) -> None:
        for feature, width in self.code.spans(self.value_dim, [min(8 * self.lanes, 64), self.lanes, 1]):
            sums = Variable(self._sums.at(feature).load(width) * decay)
            for key in self.code.range(0, count):
                element = widened(values.at(key, feature).start.load(width, values.column_stride), self.dtype)
                sums.set(fma(element, self._scores.at(key).load(), sums.get()))
            self._sums.at(feature).store(sums.get())
