"""A block of query rows with its masked scores, which the forward and the backward kernel share.

Vectors run across the block's rows, so the softmax needs no sums within a vector, and K and V are the broadcast side
of the register tile: they are read where they lie, whatever their strides.
"""

from __future__ import annotations

from collections.abc import Iterator

from einloom._backends.cpu.kernels.attention_masks import BlockMask
from einloom._backends.cpu.kernels.attention_operands import KEY_BLOCK, Addressing
from einloom._backends.cpu.kernels.attention_rescoring import BlockRescoring, rescoring_scratch
from einloom._backends.cpu.kernels.attention_scores import shaped
from einloom._backends.cpu.kernels.calling import KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import (
    Index,
    larger,
    product,
    smaller,
)
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.packing import pack_lines, transposed
from einloom._backends.cpu.kernels.pairs import rows_per_word
from einloom._backends.cpu.kernels.tiles import Matrix, Tile
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.attention_kernels import AttentionKernel
from einloom._compiler.lowering.terms import Ref
from einloom._storage.dtypes import INT64, DType

_KEYS_AHEAD = 18


def block_rows(target: Target, dtype: DType) -> int:
    return max(target.panel_width(dtype), 32)


def block_height(kernel: AttentionKernel, target: Target) -> int:
    """All rows meet the keys that any of them sees, so with windows and segments a low block wastes less."""
    sees_a_band = kernel.start is not None or kernel.segments is not None
    if sees_a_band and kernel.gradients is None:
        return max(target.panel_width(kernel.dtype), 16)
    return block_rows(target, kernel.dtype)


def block_scratch(kernel: AttentionKernel, target: Target, size: Resolve, buffers: int) -> int:
    """Room for `buffers` matrices of a block's rows by keys or features, for a `BlockMask` and for rescoring."""
    rows = block_rows(target, kernel.dtype)
    side = max(size(kernel.dim), size(kernel.value_dim), KEY_BLOCK) + 2 * rows
    matrices = scratch_bytes(kernel.dtype, *[rows * side] * (buffers + 1))
    return matrices + scratch_bytes(INT64, *[rows] * 16) + rescoring_scratch(kernel, rows)


class RowBlock(Addressing):
    """A block of query rows as the lanes of `[keys or features, height]` matrices."""

    def __init__(self, code: KernelCode, kernel: AttentionKernel) -> None:
        super().__init__(code, kernel)
        self.height, self.width = block_height(kernel, code.target), code.target.panel_width(self.dtype)
        self.tile = code.target.tile_rows
        self._mask = BlockMask(code, kernel, self.height)
        self.queries, self.scores = self.matrix(self.dim), self.matrix(KEY_BLOCK)
        self.rescoring = None if kernel.score is None else BlockRescoring(code, kernel, self.height)

    def matrix(self, rows: Index) -> Matrix:
        return Matrix(self.code.scratch(self.dtype, (rows + self.tile) * self.height), self.height, 1)

    def begin(self, entry: list[Index], first: Index, upcoming: Index) -> None:
        """Take up the block that starts at row `first`, and have the one at `upcoming` fetched meanwhile."""
        self.entry, self.first = entry, first
        self.count = smaller(product(self.code.sizes(self.kernel.rows)) - first, self.height)
        self._mask.begin(entry, self.position, self.count)
        if self.rescoring is not None:
            self.rescoring.begin(entry, self.position)
        self.gather(self.kernel.q, self.queries, self.dim)
        if self.queries.start.dtype == self.dtype:  # narrower ones would be rounded, so their scale comes later
            for place in self.vectors(self.queries, self.dim):
                place.store(place.load(self.lanes) * self.kernel.scoring.scale)
        self._prefetch_rows(self.kernel.output, first, self.value_dim)
        self._prefetch_rows(self.kernel.q, upcoming, self.dim)

    def _prefetch_rows(self, ref: Ref, first: Index, features: Index) -> None:
        rows = product(self.code.sizes(self.kernel.rows))
        for row in self.code.range(larger(first, 0), smaller(first + self.height, rows)):
            line = self.locate(ref, self.row_position(self.entry, row))
            self.prefetch(Matrix(line, 0, self.last_stride(ref)), 0, 0, features)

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
        for start, count in self.code.blocks(*self._mask.keys_in_reach(), KEY_BLOCK):
            for key, valid in self.code.blocks(0, count, self.tile):
                # Rows of one head may lie far apart, where the CPU's own prefetcher does not follow.
                for i in self.code.range(0, self.tile):
                    self.prefetch(keys, start + key + i + _KEYS_AHEAD, 0, self.dim)
                    self.prefetch(values, start + key + i, 0, self.value_dim)
                self.multiply(keys.at(start + key), valid, self.dim, self.queries, self.scores.at(key), add=False)
            if not self.kernel.scoring.only_scales:
                self.shape_scores(count)
            if self.rescoring is not None:
                self.rescoring.apply(self.scores, start, count)
            self._mask.apply(self.scores, start, count)
            yield start, count

    def shape_scores(self, count: Index) -> None:
        for place in self.vectors(self.scores, count):
            place.store(shaped(self.kernel.scoring, place.load(self.lanes)))
