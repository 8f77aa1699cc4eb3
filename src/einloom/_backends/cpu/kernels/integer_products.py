"""Products of rounded rows with quantised weights, with a fused epilogue.

As many rows as one tile holds stream each panel as it is stored. More share the work of decoding it: a piece of the
panel is unpacked into the L1 cache, and strips of rows sweep it. With many, neighbouring panels take their turn at
each piece of the depth, so that the rows stay in L2.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from einloom._backends.cpu.kernels import integer_quads, integer_tiles
from einloom._backends.cpu.kernels.blocking import STREAMED_ROWS, block_size
from einloom._backends.cpu.kernels.blocks import QuantisedMatrix
from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import Index, dot, larger, select, smaller
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.epilogues import Patch, finish, prefetch_epilogue
from einloom._backends.cpu.kernels.integer_tiles import Fetching, IntegerTile, floats_in_memory, stream_rows
from einloom._backends.cpu.kernels.rounded_rows import RoundedRun
from einloom._backends.cpu.kernels.row_blocks import own_row_blocks, row_demand
from einloom._backends.cpu.kernels.runs import rows_of_tile
from einloom._backends.cpu.kernels.terms import cycles_per_element
from einloom._backends.cpu.kernels.tiles import CACHE_LINE, Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import Factors, ProductKernel, record_words
from einloom._integers import ceil_div
from einloom._ops.block_rounding import RUN
from einloom._storage.block_table import BlockFormat
from einloom._storage.dtypes import FLOAT32

_MOST_ROWS = 288
_MOST_COLUMNS = 256
_ROWS_AHEAD = 2  # of the epilogue's own operands
_UNPACKING_IN_ROWS = 2  # what it costs
_UNPACKED_WEIGHTS = 16 << 10  # with their terms they take two thirds of a small L1 cache


class _Sweep(NamedTuple):
    """How a piece of a panel is unpacked, and how a tile then reads it."""

    unpacked_words: Callable[[BlockFormat], int]
    unpack: Callable[..., None]
    multiply_tile: Callable[..., None]


_BY_ROWS = _Sweep(integer_tiles.unpacked_words, integer_tiles.unpack, integer_tiles.multiply_tile)
_BY_QUADS = _Sweep(integer_quads.unpacked_words, integer_quads.unpack, integer_quads.multiply_tile)


class _Patching(NamedTuple):
    """Computed alike from ints, for the demand, and from run-time values, in the kernel."""

    width: int
    sweep: _Sweep
    heights: tuple[int, ...]  # of the tiles, the tallest first
    streamed_heights: tuple[int, ...]
    piece_runs: int  # that are unpacked at once, at most
    panels: Any
    rows: Any  # in a patch
    patch_panels: int

    @property
    def result_columns(self) -> int:
        """One panel more, for a window of the weight that starts inside a panel."""
        return (self.patch_panels + 1) * self.width


def _tile_heights(target: Target, formats: Sequence[BlockFormat]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For sweeping and for streaming. Each sum takes a register for its integers, and one for its floats if it can."""
    if floats_in_memory(target):
        return (4, 2), (4, 2, 1)
    if target.integer_dot == "sdot" and not target.multiplies_byte_quads:
        return (4, 2), (6, 4, 1)  # NEON multiplies only registers, so six rows spill; that pays only to decode less
    if target.registers == 32 and target.integer_dot == "vnni" and all(own.group == RUN for own in formats):
        return (6, 4, 2), (8, 6, 4, 1)  # shorter groups would go to the floats in memory too often
    if target.registers == 32 and target.integer_dot in ("vnni", "sdot"):
        return (6, 4, 2), (6, 4, 1)
    return (3, 2), (3, 1)


def _plan_patches(kernel: ProductKernel, target: Target, m: Index, n: Index) -> _Patching:
    width = target.block_panel_width
    heights, streamed_heights = _tile_heights(target, [_format_of(factors) for factors in kernel.products])
    rows = block_size(m, blocks=larger(ceil_div(m, _MOST_ROWS), 1), step=heights[0])
    return _Patching(
        width=width,
        sweep=_BY_QUADS if target.multiplies_byte_quads else _BY_ROWS,
        heights=heights,
        streamed_heights=streamed_heights,
        piece_runs=_UNPACKED_WEIGHTS // (width * RUN),
        panels=ceil_div(n, width),
        rows=rows,
        patch_panels=_MOST_COLUMNS // width,
    )


def _format_of(factors: Factors) -> BlockFormat:
    assert factors.right.blocks is not None
    return factors.right.blocks.format


def _scratch_parts(kernel: ProductKernel, patching: _Patching) -> list[Any]:
    """Elements for the unpacked piece, and for each product's results."""
    words = max(patching.sweep.unpacked_words(_format_of(factors)) for factors in kernel.products)
    results = [patching.rows * patching.result_columns for _ in kernel.products]
    return [patching.piece_runs * patching.width * words, *results]


def demand(kernel: ProductKernel, target: Target, size: Resolve) -> Demand:
    n, depth = size(kernel.n), sum(size(factors.k) for factors in kernel.products)
    patching = _plan_patches(kernel, target, size(kernel.m), n)
    entries, m, for_rows = row_demand(kernel, size, patching.rows)
    multiplying = depth * (m + 6) / (4 * target.lanes(FLOAT32))
    cost = int(entries * n * (multiplying + m * cycles_per_element(kernel.body)))
    units = entries * ceil_div(m, patching.rows) * patching.panels
    scratch = scratch_bytes(FLOAT32, *_scratch_parts(kernel, patching)) + for_rows
    return Demand(units, cost, scratch, streams=m <= STREAMED_ROWS)


def generate(code: KernelCode, kernel: ProductKernel) -> None:
    m, n = code.size(kernel.m), code.size(kernel.n)
    patching = _plan_patches(kernel, code.target, m, n)
    unpacked, *results = [code.scratch(FLOAT32, elements) for elements in _scratch_parts(kernel, patching)]
    writers = [_Writer(code, patching, factors, unpacked, own) for factors, own in zip(kernel.products, results)]
    for block, start, stop in own_row_blocks(code, kernel, patching.rows, patching.panels):
        patches = ceil_div(stop - start, patching.patch_panels)
        for panel, panels in code.blocks(start, stop, ceil_div(stop - start, patches)):
            left = panel * patching.width
            columns = smaller(panels * patching.width, n - left)
            patch = Patch(block.entry, block.top, block.height, panel, panels, left, columns, block.numbers)
            sums = [writer.multiply(patch, rows, block.sharing) for writer, rows in zip(writers, block.lefts)]
            for row in code.range(0, block.height):
                prefetch_epilogue(code, kernel, patch, row + _ROWS_AHEAD, 1)
                finish(code, kernel, patch, row, 1, [own.at(row) for own in sums])


class _Window(NamedTuple):
    """The panels that hold a patch's columns, from the first block that the product reads."""

    start: Pointer
    panels: Index


class _Writer:
    """One of a kernel's products."""

    def __init__(
        self, code: KernelCode, patching: _Patching, factors: Factors, unpacked: Pointer, results: Pointer
    ) -> None:
        self._code, self._patching, self._factors, self._unpacked = code, patching, factors, unpacked
        self._weights, self._format = QuantisedMatrix(code, factors.right), _format_of(factors)
        self._results = Matrix(results, patching.result_columns, 1)
        assert isinstance(factors.k, int)
        self._blocks, runs_in_block = factors.k // self._format.block, self._format.block // RUN
        self._pieces = ceil_div(self._blocks * runs_in_block, patching.piece_runs)
        self._piece_blocks = ceil_div(self._blocks, self._pieces)

    def multiply(self, patch: Patch, left: Matrix, m: Index) -> Matrix:
        code, width = self._code, self._patching.width
        *batch, _, across = code.sizes(self._factors.right.strides)
        first = self._weights.block_at(dot(patch.entry, batch) + patch.left * across)
        window = _Window(first.start, ceil_div(first.lane + patch.columns, width))
        rows = left.at(patch.top)
        for streamed in code.branches(m <= self._patching.streamed_heights[0]):
            if streamed:
                self._stream(window, rows, m)
            else:
                self._sweep(window, rows, patch.height)
        return self._results.at(0, first.lane)

    def _stream(self, window: _Window, rows: Matrix, height: Index) -> None:
        code = self._code
        for panel in code.range(0, window.panels):
            result = self._results.at(0, panel * self._patching.width)
            for tile_rows in self._tile_rows(rows, height, self._patching.streamed_heights):
                source = self._piece(window, panel, 0)
                code.outline(stream_rows, tile_rows, source, self._blocks, self._unpacked, result)

    def _tile_rows(self, rows: Matrix, count: Index, heights: Sequence[int]) -> Iterator[tuple[RoundedRun, ...]]:
        for numbers in rows_of_tile(self._code, count, heights):
            yield tuple(RoundedRun(self._format, rows.at(number).start) for number in numbers)

    def _piece(self, window: _Window, panel: Index, piece: Index) -> Pointer:
        weights = self._weights
        return window.start.at(panel * weights.panel_bytes + piece * (self._piece_blocks * weights.block_bytes))

    def _sweep(self, window: _Window, rows: Matrix, height: Index) -> None:
        code, pieces, runs_in_block = self._code, self._pieces, self._format.block // RUN
        sweep, few_rows = self._patching.sweep, height <= STREAMED_ROWS

        def visited(turn: Index) -> tuple[Index, Index]:
            """The panel and its piece. Few rows read memory in order. The turn after the last is the next patch's."""
            in_order = few_rows | (turn >= window.panels * pieces)
            panel = select(in_order, turn // pieces, turn % window.panels)
            return panel, select(in_order, turn % pieces, turn // window.panels)

        for turn in code.range(0, window.panels * pieces):
            panel, piece = visited(turn)
            first_block = piece * self._piece_blocks
            runs = smaller(self._blocks - first_block, self._piece_blocks) * runs_in_block
            following = self._piece(window, *visited(turn + 1))
            share = partial(self._share_of_fetching, following, height + _UNPACKING_IN_ROWS)
            source = self._piece(window, panel, piece)
            code.outline(sweep.unpack, self._format, source, runs, self._unpacked, share(0, _UNPACKING_IN_ROWS))
            left = rows.at(0, first_block * runs_in_block * record_words(self._format))
            results = self._results.at(0, panel * self._patching.width)
            for top, count in code.blocks(0, height, self._strip_rows(height)):
                fetching = share(_UNPACKING_IN_ROWS + top, count)
                for tile_rows in self._tile_rows(left.at(top), count, self._patching.heights):
                    tile = IntegerTile(tile_rows, self._unpacked, runs, results.at(top), piece > 0, fetching)
                    code.outline(sweep.multiply_tile, tile)

    def _strip_rows(self, height: Index) -> Index:
        """Two middling tiles are quicker than a tall one and a short one, whose few sums wait for each other."""
        tallest, second, *_ = self._patching.heights
        rows: Index = select(height <= 2 * second, second, tallest)
        return rows

    def _share_of_fetching(self, piece: Pointer, work: Index, start: Index, amount: Index) -> Fetching:
        """Each stage of a turn fetches as much of the next piece as it has of the work, so memory is never idle."""
        size, runs = self._piece_blocks * self._weights.block_bytes, self._piece_blocks * (self._format.block // RUN)
        each_run = ceil_div(amount * size, work * runs)
        count = ceil_div(each_run, CACHE_LINE)
        return Fetching(piece.at(start * size // work), ceil_div(each_run, count), count)
