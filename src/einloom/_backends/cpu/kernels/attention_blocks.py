"""What attention's kernels share: finding their operands, and a block of query rows with its masked scores.

Vectors run across the block's rows, so the softmax needs no sums within a vector, and K and V are the broadcast side
of the register tile: they are read where they lie, whatever their strides.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

from einloom._backends.cpu.kernels.attention_scores import peak_of_sink, shaped
from einloom._backends.cpu.kernels.calling import KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import (
    I1,
    I32,
    Condition,
    Index,
    Val,
    Variable,
    dot,
    is_static,
    larger,
    product,
    select,
    smaller,
    unravel,
)
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, decode, widened
from einloom._backends.cpu.kernels.packing import pack_lines, transposed
from einloom._backends.cpu.kernels.pairs import rows_per_word
from einloom._backends.cpu.kernels.tiles import CACHE_LINE, Matrix, Tile
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.attention_kernels import AttentionKernel
from einloom._compiler.lowering.terms import Ref
from einloom._storage.dtypes import BOOL, INT64, DType

KEY_BLOCK = 144
_KEYS_AHEAD = 18


def block_rows(target: Target, dtype: DType) -> int:
    return max(target.panel_width(dtype), 32)


def block_scratch(kernel: AttentionKernel, target: Target, size: Resolve, buffers: int) -> int:
    """Room for `buffers` matrices of a block's rows by keys or features, and for the tables of a `RowBlock`."""
    rows = block_rows(target, kernel.dtype)
    side = max(size(kernel.dim), size(kernel.value_dim), KEY_BLOCK) + 2 * rows
    return scratch_bytes(kernel.dtype, *[rows * side] * buffers) + scratch_bytes(INT64, *[rows] * 16)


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


class RowBlock(Addressing):
    """A block of query rows as the lanes of `[keys or features, height]` matrices. Spare lanes see no keys."""

    def __init__(self, code: KernelCode, kernel: AttentionKernel) -> None:
        super().__init__(code, kernel)
        self.height, self.width = block_rows(code.target, self.dtype), code.target.panel_width(self.dtype)
        self.tile = code.target.tile_rows
        self._limits, self._segments = code.scratch(INT64, self.height), code.scratch(INT64, self.height)
        self._starts = code.scratch(INT64, self.height)
        self._starts_in_block, self._limits_in_block = [code.scratch(self.dtype, self.height) for _ in range(2)]
        self._bias_rows = code.scratch(INT64, self.height)
        self.queries, self.scores = self.matrix(self.dim), self.matrix(KEY_BLOCK)

    def matrix(self, rows: Index) -> Matrix:
        return Matrix(self.code.scratch(self.dtype, (rows + self.tile) * self.height), self.height, 1)

    def begin(self, entry: list[Index], first: Index) -> None:
        """Take up the block that starts at row `first`."""
        self.entry, self.first = entry, first
        self.count = smaller(product(self.code.sizes(self.kernel.rows)) - first, self.height)
        self._tabulate_rows()
        self.gather(self.kernel.q, self.queries, self.dim)
        if self.queries.start.dtype == self.dtype:  # narrower ones would be rounded, so their scale comes later
            for place in self.vectors(self.queries, self.dim):
                place.store(place.load(self.lanes) * self.kernel.scoring.scale)

    def _tabulate_rows(self) -> None:
        """Note what masking needs of each row: its start and limit, its segment, and where its bias lies."""
        code, kernel = self.code, self.kernel
        shortest, longest = Variable(code.index(self.keys)), Variable(code.index(0))
        for lane in code.range(0, self.height):
            position = self.position(lane)
            for ref, features in ((kernel.q, self.dim), (kernel.output, self.value_dim)):
                self.prefetch(Matrix(self.locate(ref, position), 0, self.last_stride(ref)), 0, 0, features)
            limit = select(lane < self.count, self.limit(position), 0)
            self._limits.at(lane).store(limit)
            shortest.set(smaller(shortest.get(), limit))
            longest.set(larger(longest.get(), limit))
            if kernel.start is not None:
                self._starts.at(lane).store(self.start(position))
            if kernel.segments is not None:
                self._segments.at(lane).store(self.locate(kernel.segments.of_queries, position).load())
            if kernel.bias is not None:
                self._bias_rows.at(lane).store(code.index(dot(position, code.sizes(kernel.bias.strides))))
        self._shortest, self._longest = shortest.get(), longest.get()
        self._earliest: Index = 0
        self._latest: Index = 0
        if kernel.start is not None:
            starts = self._starts.load(self.height)
            self._earliest, self._latest = starts.fold(smaller), starts.fold(larger)

    def position(self, lane: Index) -> list[Index]:
        return self.row_position(self.entry, self.first + smaller(lane, self.count - 1))

    def gather(self, ref: Ref, target: Matrix, features: Index) -> None:
        """Read each row into its lane."""

        def line(lane: Index) -> Pointer:
            return self.locate(ref, self.position(lane))

        pack_lines(self.code, target.start, self.height, line, features, self.last_stride(ref))

    def scatter(self, source: Matrix, factors: Pointer | None, ref: Ref, features: Index) -> None:
        """Write each lane, times its factor or else the scale, to its row."""
        stride, side = self.last_stride(ref), min(self.lanes, 8)
        for lane in self.code.range(0, self.count, side):
            rows = [self.locate(ref, self.position(lane + i)) for i in range(side)]
            factor = self.kernel.scoring.scale if factors is None else factors.at(lane).load(side)
            for feature, width in self.code.spans(features, [side, 1]):
                square = [source.at(feature + i, lane).start.load(side) * factor for i in range(width)]
                values = transposed(square) if width > 1 else [square[0].lane(i) for i in range(side)]
                # Backwards, since spare lanes have the address of the last row.
                for row, value in zip(rows[::-1], values[::-1]):
                    row.at(feature * stride).store(value, stride)

    def vectors(self, matrix: Matrix, rows: Index) -> Iterator[Pointer]:
        for offset in self.code.range(0, rows * self.height, self.lanes):
            yield matrix.start.at(offset)

    def multiply(self, left: Matrix, rows: Index, depth: Index, right: Matrix, result: Matrix, *, add: bool) -> None:
        """`result[:rows] (+)= left[:rows, :depth] @ right[:depth]`."""
        paired = rows_per_word(right.start.dtype)
        for row, valid in self._tiles_over(rows):
            height = valid if isinstance(valid, int) else self.tile
            for lane in self.code.range(0, self.height, self.width):
                panel, target = right.at(0, lane * paired).start, result.at(row, lane)
                tile = Tile(left.at(row), height, valid, [panel], self.height, depth, target, add, in_pairs=paired > 1)
                tile.multiply(self.code)

    def _tiles_over(self, rows: Index) -> Iterator[tuple[Index, Index]]:
        """The first row of each tile, and how many it has. A static remainder gets a lower tile of its own."""
        rest = rows % self.tile if isinstance(rows, int) else 0
        yield from self.code.blocks(0, rows - rest, self.tile)
        if rest:
            yield rows - rest, rest

    def key_blocks(self) -> Iterator[tuple[Index, Index]]:
        """Each block of keys that some row sees, with its masked scores in `self.scores`."""
        keys, values = self.by_keys(self.kernel.k, self.entry), self.by_keys(self.kernel.v, self.entry)
        for start, count in self.code.blocks(*self._keys_in_reach(), KEY_BLOCK):
            for key, valid in self.code.blocks(0, count, self.tile):
                # Rows of one head may lie far apart, where the CPU's own prefetcher does not follow.
                for i in self.code.range(0, self.tile):
                    self.prefetch(keys, start + key + i + _KEYS_AHEAD, 0, self.dim)
                    self.prefetch(values, start + key + i, 0, self.value_dim)
                self.multiply(keys.at(start + key), valid, self.dim, self.queries, self.scores.at(key), add=False)
            if not self.kernel.scoring.only_scales:
                self.shape_scores(count)
            self._mask(start, count)
            yield start, count

    def shape_scores(self, count: Index) -> None:
        for place in self.vectors(self.scores, count):
            place.store(shaped(self.kernel.scoring, place.load(self.lanes)))

    def _key_segments(self, key: Index, lanes: int = 1) -> Val:
        assert self.kernel.segments is not None
        of_keys = self.kernel.segments.of_keys
        return self.locate(of_keys, [*self.entry, key]).load(lanes, self.last_stride(of_keys))

    def _keys_in_reach(self) -> tuple[Index, Index]:
        """With segments, only from the first key to the last whose segment lies between those of the rows."""
        if self.kernel.segments is None:
            return self._earliest, self._longest
        code, of_rows = self.code, self._segments.load(self.height)
        self._lowest, self._highest = of_rows.fold(smaller), of_rows.fold(larger)
        first, stop = Variable(code.index(self._longest)), Variable(code.index(0))
        for offset, width in code.spans(larger(self._longest - self._earliest, 0), [8, 1]):
            key = self._earliest + offset
            segments = self._key_segments(key, width)
            inside = (segments >= self._lowest) & (segments <= self._highest)
            keys = code.lane_numbers(width) + key
            for _ in code.when(inside.fold(operator.or_)):
                first.set(smaller(first.get(), select(inside, keys, self._longest).fold(smaller)))
                stop.set(select(inside, keys + 1, 0).fold(larger))
        return first.get(), stop.get()

    def _mask(self, start: Index, count: Index) -> None:
        code = self.code
        self._relative_to_block(self._limits, start, self._limits_in_block)
        if self.kernel.start is not None:
            self._relative_to_block(self._starts, start, self._starts_in_block)
        if self.kernel.bias is None and self.kernel.segments is None:
            all_see_from = smaller(larger(self._latest - start, 0), count) if self.kernel.start else 0
            for key in code.range(0, all_see_from):
                self._mask_key(start, key)
            for key in code.range(larger(self._shortest - start, all_see_from), count):
                self._mask_key(start, key)
        else:
            for key in code.range(0, count):
                for _ in code.when(self._changes_scores_of(start + key)):
                    self._mask_key(start, key)

    def _relative_to_block(self, positions: Pointer, start: Index, target: Pointer) -> None:
        """These are small, so they compare exactly as floats, in one vector."""
        for lane in self.code.range(0, self.height, self.lanes):
            relative = smaller(larger(positions.at(lane).load(self.lanes) - start, 0), KEY_BLOCK)
            target.at(lane).store(relative.convert("trunc", I32).convert("sitofp", IN_REGISTER[self.dtype]))

    def _mask_key(self, start: Index, key: Index) -> None:
        """`key` counts from the block's `start`."""
        code, kernel, lanes = self.code, self.kernel, self.lanes
        for lane in code.range(0, self.height, lanes):
            place = self.scores.at(key, lane).start
            scores = place.load(lanes)
            if kernel.bias is not None:
                scores = self.biased(scores, self._bias(kernel.bias, start + key, lane))
            number = code.index(key).convert("sitofp", scores.kind)
            seen = number < self._limits_in_block.at(lane).load(lanes)
            if kernel.start is not None:
                seen &= number >= self._starts_in_block.at(lane).load(lanes)
            if kernel.segments is not None:
                seen &= self._segments.at(lane).load(lanes).equals(self._key_segments(start + key))
            place.store(select(seen, scores, -math.inf))

    def _changes_scores_of(self, key: Index) -> Condition:
        """False where all rows are known to see the key as it is, which is the rule with padding and packed texts."""
        bias, changes = self.kernel.bias, self._shortest <= key
        if self.kernel.start is not None:
            changes |= key < self._latest
        if bias is not None:
            if bias.dtype != BOOL or not self._same_for_rows(bias):
                return True
            changes |= ~self._bias(bias, key, 0)
        if self.kernel.segments is not None:
            changes |= self._lowest.differs(self._highest) | self._lowest.differs(self._key_segments(key))
        return changes

    def _same_for_rows(self, bias: Ref) -> bool:
        return all(stride == 0 for stride in bias.strides[len(self.entry) : -1])

    def _bias(self, bias: Ref, key: Index, lane: Index) -> Val:
        column = self.code.pointer(bias).at(key * self.last_stride(bias))
        lanes = 1 if self._same_for_rows(bias) else self.lanes
        rows = [column.at(self._bias_rows.at(lane + i).load()) for i in range(lanes)]
        return decode(self.code.vector([row.load_bits() for row in rows]), bias.dtype)
