"""The register tile at the heart of every product, and the packing that feeds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from einloom._backends.cpu.code import Code, Condition, Index, Val, Variable, is_static, smaller
from einloom._backends.cpu.elements import IN_REGISTER, Pointer, decode, widened
from einloom._backends.cpu.functions import fma

CACHE_LINE = 64
_UNROLLED = 4


class Matrix(NamedTuple):
    start: Pointer
    row_stride: Index
    column_stride: Index

    def at(self, row: Index, column: Index = 0) -> Matrix:
        return self._replace(start=self.start.at(row * self.row_stride + column * self.column_stride))

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.start, self.column_stride, self.row_stride)


class Tile(NamedTuple):
    """`result[:rows] (+)= left[:rows, :depth] @ panels`, side by side, each panel's rows `panel_stride` apart.

    Rows past `valid_rows` repeat the last valid one, so `result` needs room for them but `left` is never overrun.
    Each result is one chain of multiply-adds in order of depth, so it does not depend on the tile's shape.
    """

    left: Matrix
    rows: int
    valid_rows: Index
    panels: Sequence[Pointer]
    panel_stride: Index
    depth: Index
    result: Matrix
    accumulate: Condition
    look_ahead: int = 0  # how many rows of the panels to prefetch ahead
    width: int | None = None  # of a panel, if it is not the target's own

    def multiply(self, code: Code) -> None:
        starts = [self.left.at(smaller(row, self.valid_rows - 1) if row else 0).start for row in range(self.rows)]
        code.outline(_multiply, self._replace(valid_rows=0, left=self.left._replace(row_stride=0)), starts)


def _multiply(code: Code, tile: Tile, starts: Sequence[Pointer]) -> None:
    dtype = tile.result.start.dtype
    lanes, width = code.target.lanes(dtype), tile.width or code.target.panel_width(dtype)
    columns = [panel.at(offset) for panel in tile.panels for offset in range(0, width, lanes)]
    sums = [[Variable(code.constant(0, IN_REGISTER[dtype], lanes)) for _ in columns] for _ in starts]
    unrolled = _UNROLLED if len(tile.panels) == 1 else 2
    for first, count in code.spans(tile.depth, [unrolled, 1]):
        if count == unrolled:
            for panel in tile.panels if tile.look_ahead else ():
                for line in range(0, count * width, CACHE_LINE // panel.dtype.itemsize):
                    panel.at((first + tile.look_ahead) * tile.panel_stride + line).prefetch(level=2)
        for k in (first + i for i in range(count)):
            factors = [widened(column.at(k * tile.panel_stride).load(lanes), dtype) for column in columns]
            for start, totals in zip(starts, sums):
                element = widened(start.at(k * tile.left.column_stride).load(), dtype).splat(lanes)
                for factor, total in zip(factors, totals):
                    total.set(fma(element, factor, total.get()))
    places = [(tile.result.at(r, c * lanes).start, s.get()) for r, row in enumerate(sums) for c, s in enumerate(row)]
    for adding in code.branches(tile.accumulate):
        for place, value in places:
            place.store(place.load(lanes) + value if adding else value)


def _transposed(rows: list[Val]) -> list[Val]:
    """A square of vectors, by swapping ever smaller blocks across the diagonal."""
    size, block = len(rows), len(rows) // 2
    while block:
        low = [i if not i & block else size + i - block for i in range(size)]
        high = [i + block if not i & block else size + i for i in range(size)]
        for first in (i for i in range(size) if not i & block):
            a, b = rows[first], rows[first + block]
            rows[first], rows[first + block] = a.shuffle(low, b), a.shuffle(high, b)
        block //= 2
    return rows


def pack_lines(
    code: Code,
    panel: Pointer,
    width: int,
    line: Callable[[Index], Pointer],
    depth: Index,
    stride: Index,
    offset_of: Callable[[Index], Index] | None = None,
) -> None:
    """`panel[k, j] = line(j)[k * stride]` for `j < width`: each line of the source becomes one lane.

    `offset_of` replaces `k * stride` for lines that are contiguous only in aligned stretches.
    """
    side = min(width, 8 if panel.dtype.itemsize <= 4 else 4) if is_static(stride, 1) else 1
    for first in code.range(0, width, side):
        lines = [line(first + j) for j in range(side)]
        for k, count in code.spans(depth, [side, 1]):
            offset = k * stride if offset_of is None else offset_of(k)
            square = [_fetch(source.at(offset), count, panel) for source in lines]
            for i, across in enumerate(_transposed(square) if count == side else [code.vector(square)]):
                panel.at((k + i) * width + first).store_bits(across)


def pack_rows(
    code: Code, panels: Pointer, width: int, panel_size: Index, source: Matrix, depth: Index, columns: Index
) -> None:
    """Cut `source[:depth, :columns]`, whose rows are contiguous, into panels. Spare lanes repeat the last column."""
    whole = columns // width
    for k in code.range(0, depth):
        row, target = source.at(k).start, panels.at(k * width)
        for panel in code.range(0, whole):
            target.at(panel * panel_size).store_bits(_fetch(row.at(panel * width), width, panels))
        for _ in code.when(whole * width < columns):
            for j in code.range(0, width):
                element = _fetch(row.at(smaller(whole * width + j, columns - 1)), 1, panels)
                target.at(whole * panel_size + j).store_bits(element)


def pack_matrix(
    code: Code, panels: Pointer, width: int, source: Matrix, depth: Index, columns: Index, panel_size: Index
) -> None:
    """Any `source[:depth, :columns]` into panels that start `panel_size` apart."""
    if is_static(source.column_stride, 1):
        pack_rows(code, panels, width, panel_size, source, depth, columns)
        return
    for first in code.range(0, columns, width):

        def line(j: Index, first: Index = first) -> Pointer:
            return source.at(0, smaller(first + j, columns - 1)).start

        pack_lines(code, panels.at(first // width * panel_size), width, line, depth, source.row_stride)


def _fetch(source: Pointer, lanes: int, target: Pointer) -> Val:
    bits = source.load_bits(lanes)
    return bits if source.dtype == target.dtype else widened(decode(bits, source.dtype), target.dtype)
