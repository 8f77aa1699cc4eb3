"""The register tile at the heart of every product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from einloom._backends.cpu.kernels.code import F32, Code, Condition, Index, Val, Variable, is_static, larger, smaller
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, widened
from einloom._backends.cpu.kernels.functions import fma
from einloom._backends.cpu.kernels.pairs import add_products, add_quad_products, half, load_words, rows_per_word
from einloom._backends.cpu.kernels.quads import by_outputs, rows_of
from einloom._storage.dtypes import BYTE, FLOAT32

CACHE_LINE = 64
_QUAD_DEPTH = 4
_CHAIN = 128  # multiply-adds into one register; rounding error grows with the root of this


class Matrix(NamedTuple):
    start: Pointer
    row_stride: Index
    column_stride: Index

    def at(self, row: Index, column: Index = 0) -> Matrix:
        return self._replace(start=self.start.at(row * self.row_stride + column * self.column_stride))

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.start, self.column_stride, self.row_stride)


class Prefetch(NamedTuple):
    """Memory to bring into L2 meanwhile: from each of `starts` on, `lines` places each round, `step` bytes apart."""

    starts: Sequence[Pointer]
    lines: int
    step: Index = CACHE_LINE


class Tile(NamedTuple):
    """`result[:rows] (+)= left[:rows, :depth] @ panels`, side by side, each panel's rows `panel_stride` apart.

    Rows past `valid_rows` repeat the last valid one, so `result` needs room for them but `left` is never overrun.
    Each result is a sum of chains of multiply-adds in order of depth, so it does not depend on the tile's shape.
    """

    left: Matrix
    rows: int
    valid_rows: Index
    panels: Sequence[Pointer]
    panel_stride: Index
    depth: Index
    result: Matrix
    accumulate: Condition
    prefetch: Prefetch | None = None
    width: int | None = None  # of a panel, if it is not the target's own
    in_pairs: bool = False  # `left` is made of pairs like the panels, and the CPU multiplies those
    offsets: Pointer | None = None  # of each depth from a row's start, in place of `left`'s stride
    next_strip: Index | None = None  # how far from each row of `left` is one to bring into L2 meanwhile

    @staticmethod
    def unrolled(panels: int) -> int:
        """Rows of words that each round of the loop takes from each panel."""
        return 4 if panels == 1 else 2

    def multiply(self, code: Code, start_of: Callable[[Index], Pointer] | None = None) -> None:
        """`start_of` finds a row that `left`'s stride would not."""
        rows = [smaller(row, self.valid_rows - 1) if row else 0 for row in range(self.rows)]
        starts = [self.left.at(row).start if start_of is None else start_of(row) for row in rows]
        code.outline(_multiply, self._replace(valid_rows=0, left=self.left._replace(row_stride=0)), starts)


def _multiply(code: Code, tile: Tile, starts: Sequence[Pointer]) -> None:
    span = larger(tile.depth, 1)  # a depth of zero still writes zeros
    # Pairs take one chain, since rounding them to bfloat16 has cost far more than it does.
    for top, depth in [(0, span)] if tile.in_pairs else code.blocks(0, span, _CHAIN):
        _add_chain(code, tile, starts, top, smaller(depth, tile.depth), (top > 0) | tile.accumulate)


def _add_chain(code: Code, tile: Tile, starts: Sequence[Pointer], top: Index, depth: Index, add: Condition) -> None:
    dtype, rows = tile.result.start.dtype, rows_per_word(tile.panels[0].dtype)
    width = tile.width or code.target.panel_width(dtype)
    lanes = min(code.target.lanes(dtype), width)
    columns = [panel.at(offset * rows) for panel in tile.panels for offset in range(0, width, lanes)]
    sums = [[Variable(code.constant(0, IN_REGISTER[dtype], lanes)) for _ in columns] for _ in starts]

    def along_row(k: Index) -> Index:
        return k * tile.left.column_stride if tile.offsets is None else tile.offsets.at(k).load()

    def add_row(k: Index, number: int) -> None:
        """`number` counts within the word that starts at depth `k`."""
        places = [column.at(k * tile.panel_stride) for column in columns]
        factors = [half(load_words(place, lanes), number) if rows > 1 else place.load(lanes) for place in places]
        factors = [widened(factor, dtype) for factor in factors]
        offset = along_row(k + number)
        for start, totals in zip(starts, sums):
            element = widened(start.at(offset).load(), dtype).splat(lanes)
            for factor, total in zip(factors, totals):
                total.set(fma(element, factor, total.get()))

    def add_pair(k: Index) -> None:
        factors = [load_words(column.at(k * tile.panel_stride), lanes) for column in columns]
        offset = along_row(k)
        for start, totals in zip(starts, sums):
            pair = load_words(start.at(offset)).splat(lanes)
            for factor, total in zip(factors, totals):
                total.set(add_products(total.get(), pair, factor))

    unrolled = rows * Tile.unrolled(len(tile.panels))
    widths = [unrolled, rows, 1]
    if _takes_quads(code, tile):
        whole_rounds = depth // unrolled * unrolled
        for totals, values in zip(sums, _sums_by_quads(code, tile, starts, columns, top, whole_rounds, unrolled)):
            for total, value in zip(totals, values):
                total.set(value)
        top, depth, widths = top + whole_rounds, depth - whole_rounds, [rows, 1]
    for offset, count in code.spans(depth, widths):
        first = top + offset
        if count == unrolled:
            _prefetch_in_round(code, tile, starts, first, unrolled)
        for k in (first + i for i in range(0, count, rows)):
            if tile.in_pairs and count > 1:
                add_pair(k)
            else:
                for number in range(min(rows, count)):
                    add_row(k, number)
    places = [(tile.result.at(r, c * lanes).start, s.get()) for r, row in enumerate(sums) for c, s in enumerate(row)]
    for adding in code.branches(add):
        for place, value in places:
            place.store(place.load(lanes) + value if adding else value)


def _takes_quads(code: Code, tile: Tile) -> bool:
    """Rows whose pairs lie apart would cost as much to bring together as the instruction saves."""
    are_contiguous = tile.offsets is None and is_static(tile.left.column_stride, 1)
    return tile.in_pairs and code.target.multiplies_bfloat16_quads and tile.rows % 2 == 0 and are_contiguous


def _sums_by_quads(
    code: Code,
    tile: Tile,
    starts: Sequence[Pointer],
    columns: Sequence[Pointer],
    top: Index,
    depth: Index,
    unrolled: int,
) -> list[list[Val]]:
    """Each row's sums over a depth of whole rounds, with the bits that pair after pair would give."""
    lanes, couples = code.target.lanes(FLOAT32), list(zip(starts[::2], starts[1::2]))
    quads = [[Variable(code.constant(0, F32, lanes)) for _ in range(2 * len(columns))] for _ in couples]
    for first in code.range(top, top + depth, unrolled):
        _prefetch_in_round(code, tile, starts, first, unrolled)
        for k in (first + i for i in range(0, unrolled, _QUAD_DEPTH)):
            halves = [[load_words(start.at(k), 2) for start in couple] for couple in couples]
            lefts = [upper.shuffle(range(lanes), lower) for upper, lower in halves]
            for number, column in enumerate(columns):
                words = [load_words(column.at((k + later) * tile.panel_stride), lanes) for later in (0, 2)]
                for side, outputs in enumerate(by_outputs(*words)):
                    for left, own in zip(lefts, quads):
                        total = own[2 * number + side]
                        total.set(add_quad_products(total.get(), left, outputs))
                last = quads[-1][2 * number + 1]
                last.set(last.get().fenced())  # or later loads come too early to find registers
    return rows_of([[total.get() for total in own] for own in quads])


def _prefetch_in_round(code: Code, tile: Tile, starts: Sequence[Pointer], first: Index, unrolled: int) -> None:
    if tile.prefetch:
        for start in tile.prefetch.starts:
            for line in range(tile.prefetch.lines):
                number = first // unrolled * tile.prefetch.lines + line
                start._replace(dtype=BYTE).at(number * tile.prefetch.step).prefetch(level=2)
    if tile.next_strip is not None:
        _prefetch_strip(code, [start.at(tile.next_strip) for start in starts], first)


def _prefetch_strip(code: Code, starts: Sequence[Pointer], k: Index) -> None:
    for _ in code.when((code.index(k) % (CACHE_LINE // starts[0].dtype.itemsize)).equals(0)):
        for start in starts:
            start.at(k).prefetch(level=2)
