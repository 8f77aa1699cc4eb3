"""A product with a quantised weight. Its rows are quantised in blocks too, so that the inner loop is in integers."""

from __future__ import annotations

from typing import NamedTuple

from einloom._backends.cpu.kernels.blocking import Blocking
from einloom._backends.cpu.kernels.calling import KernelCode
from einloom._backends.cpu.kernels.code import (
    F32,
    I8,
    I32,
    Code,
    Condition,
    Index,
    Val,
    Variable,
    larger,
    select,
    smaller,
)
from einloom._backends.cpu.kernels.elements import Pointer, widened
from einloom._backends.cpu.kernels.functions import fma
from einloom._backends.cpu.kernels.integer_dots import IntegerDot
from einloom._backends.cpu.kernels.quantised_weights import QuantisedWeights
from einloom._backends.cpu.kernels.tiles import CACHE_LINE, Matrix
from einloom._storage.block_formats import BLOCK, SCALE_BYTES, WORD_BYTES, WORDS, block_bytes
from einloom._storage.dtypes import BYTE, FLOAT16, FLOAT32, INT32

# A block of activations: their codes, their scale, and what the weights' offset adds to a sum with them.
ACTIVATION_BYTES = BLOCK + 8
_LARGEST_CODE = 127
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LOOK_AHEAD_BYTES = 2048


class Activations:
    """Some rows of the left operand, in scratch memory."""

    def __init__(self, code: KernelCode, blocking: Blocking, depth: Index, format_: str) -> None:
        self._code, self._depth, self._offset = code, depth, IntegerDot(code, format_).offset
        self._row_bytes = depth // BLOCK * ACTIVATION_BYTES
        self._memory = code.scratch(BYTE, blocking.rows * self._row_bytes)

    def row(self, number: Index) -> Pointer:
        return self._memory.at(number * self._row_bytes)

    def fill(self, left: Matrix, rows: Index) -> None:
        for row in self._code.range(0, rows):
            for block in self._code.range(0, self._depth // BLOCK):
                values = widened(left.at(row, block * BLOCK).start.load(BLOCK, left.column_stride), FLOAT32)
                self._quantise(values, self.row(row).at(block * ACTIVATION_BYTES))

    def _quantise(self, values: Val, target: Pointer) -> None:
        # Compared as integers, NaN is the largest, and so reaches the result through the scale.
        largest = abs(values).bits().fold(larger).convert("bitcast", F32)
        scale = largest * (1 / _LARGEST_CODE)
        inverse = select(largest > 2.0**-120, _LARGEST_CODE / largest, 0)
        codes = fma(values, inverse, _ROUNDER).bits() - values.like(_ROUNDER).bits()
        target.store_bits(codes.convert("trunc", I8))
        Pointer(target.at(BLOCK).address, FLOAT32).store(scale)
        if self._offset:
            Pointer(target.at(BLOCK + 4).address, INT32).store(codes.fold(lambda a, b: a + b) * -self._offset)


class _IntegerTile(NamedTuple):
    """`result (+)= rows @ some vectors of each panel`. Each result adds its blocks in order, whatever the tile."""

    format: str
    rows: tuple[Pointer, ...]
    panels: tuple[Pointer, ...]
    first_lane: Index
    vectors: int
    blocks: Index
    result: Matrix
    accumulate: Condition
    prefetches: bool


def _multiply(code: Code, tile: _IntegerTile) -> None:
    lanes, width, dot = code.target.lanes(FLOAT32), code.target.panel_width(FLOAT32), IntegerDot(code, tile.format)
    size, words = width * block_bytes(tile.format), WORDS[tile.format]
    columns = [(i, tile.first_lane + vector * lanes) for i in range(len(tile.panels)) for vector in range(tile.vectors)]
    sums = [[Variable(code.constant(0, F32, lanes)) for _ in columns] for _ in tile.rows]
    for block in code.range(0, tile.blocks):
        rows = [row.at(block * ACTIVATION_BYTES) for row in tile.rows]
        panels = [panel.at(block * size) for panel in tile.panels]
        for panel in panels if tile.prefetches else ():
            for line in range(0, size, CACHE_LINE):
                panel.at(_LOOK_AHEAD_BYTES + line).prefetch(level=2)
        totals = [
            [_field(row, BLOCK + 4, lanes) if dot.offset else code.constant(0, I32, lanes)] * len(columns)
            for row in rows
        ]
        for word in range(words):
            places = [panels[i].at(SCALE_BYTES * width + (word * width + lane) * WORD_BYTES) for i, lane in columns]
            loaded = [place.load_bits(lanes * WORD_BYTES) for place in places]
            for half in range(BLOCK // WORD_BYTES // words):
                codes = [dot.prepare(_codes_in(x, tile.format, half)) for x in loaded]
                for row, own in zip(rows, totals):
                    activations = _field(row, (half * words + word) * WORD_BYTES, lanes).viewed_as(I8)
                    own[:] = [dot.add(total, x, activations) for total, x in zip(own, codes)]
        scales = [Pointer(panels[i].address, FLOAT16).at(lane).load(lanes) for i, lane in columns]
        for row, own, running in zip(rows, totals, sums):
            factor = _field(row, BLOCK, lanes).convert("bitcast", F32)
            for total, scale, result in zip(own, scales, running):
                result.set(fma(total.convert("sitofp", F32), scale * factor, result.get()))
    for adding in code.branches(tile.accumulate):
        for r, running in enumerate(sums):
            for (i, lane), result in zip(columns, running):
                place = tile.result.at(r, i * width + lane).start
                place.store(place.load(lanes) + result.get() if adding else result.get())


def _codes_in(stored: Val, format_: str, half: int) -> Val:
    """A byte holds one 8-bit code, or a 4-bit one in each half."""
    if format_ == "q8_0":
        return stored
    codes: Val = stored.shift_in_zeros(4) if half else stored & 15
    return codes


def _field(block: Pointer, offset: int, lanes: int) -> Val:
    return Pointer(block.at(offset).address, INT32).load().splat(lanes)


class QuantisedProduct:
    def __init__(self, code: KernelCode, weights: QuantisedWeights, activations: Activations) -> None:
        self._code, self._weights, self._activations = code, weights, activations

    def multiply(
        self,
        first_row: Index,
        rows: Index,
        panels: list[Index],
        depth_range: tuple[Index, Index],
        result: Matrix,
        tile_rows: int,
        streaming: bool,
    ) -> None:
        """Up to `tile_rows` rows times the panels at these positions, over one block of the depth."""
        code, target = self._code, self._code.target
        start, depth = depth_range
        sources = tuple(self._weights.block(panel + start * self._weights.width) for panel in panels)
        # Both the integer sums and the running totals need registers, so a tile holds half of what a float one does.
        vectors = target.tile_vectors if tile_rows == 1 else min(target.tile_vectors, 2)
        height = max(n for n in range(1, target.tile_rows * target.tile_vectors // 4 + 1) if tile_rows % n == 0)
        for lane in code.range(0, self._weights.width, vectors * target.lanes(FLOAT32)):
            for row in code.range(0, rows if tile_rows > height else height, height):
                numbers = [first_row + smaller(row + i, rows - 1) for i in range(height)]
                starts = tuple(self._activations.row(n).at(start // BLOCK * ACTIVATION_BYTES) for n in numbers)
                tile = _IntegerTile(
                    self._weights.format,
                    starts,
                    sources,
                    first_lane=lane,
                    vectors=vectors,
                    blocks=depth // BLOCK,
                    result=result.at(row),
                    accumulate=start > 0,
                    prefetches=streaming,
                )
                code.outline(_multiply, tile)
