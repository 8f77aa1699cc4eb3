"""Matrix products with a fused epilogue.

With many rows, a block of the right operand is packed into panels that stay in the L2 cache, and strips of the left
operand sweep it from L1. With few rows the time goes into reading the weight, so it is streamed straight from its
stored panels, several at once. Both add in the same order, so a row's result does not depend on the other rows.
"""

from __future__ import annotations

from collections.abc import Iterator

from einloom._backends.cpu.kernels.blocking import (
    STREAMED_ROWS,
    STREAMS,
    STRIP_LANES,
    Blocking,
    in_pairs,
    in_whole_streams,
    packs_left,
    plan_blocking,
    weighs_rows,
)
from einloom._backends.cpu.kernels.blocks import QuantisedMatrix
from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import (
    Condition,
    Index,
    Val,
    Variable,
    dot,
    is_static,
    larger,
    select,
    smaller,
)
from einloom._backends.cpu.kernels.dequantising import dequantise_outputs
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.epilogues import Patch, finish, matrix_of, prefetch_epilogue
from einloom._backends.cpu.kernels.nested import NestedMatrix
from einloom._backends.cpu.kernels.packing import (
    copy_words,
    pack_lines,
    pack_matrix,
    pack_rows,
    rows_in_words,
    widen_panel,
)
from einloom._backends.cpu.kernels.pairs import rows_per_word
from einloom._backends.cpu.kernels.row_blocks import ProductRows, own_row_blocks, row_demand
from einloom._backends.cpu.kernels.terms import cycles_per_element
from einloom._backends.cpu.kernels.tiles import CACHE_LINE, Matrix, Prefetch, Tile
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import GroupedDepth, GroupedRows, ProductKernel
from einloom._compiler.lowering.terms import Ref
from einloom._integers import ceil_div
from einloom._storage.block_table import SMALLEST_GROUP
from einloom._storage.dtypes import BFLOAT16, INT32

_LOOK_AHEAD_BYTES = 1024
_SHORT_TILE = 4
_COLUMNS_AHEAD = 64
_L1_WAY_BYTES = 4096


def demand(kernel: ProductKernel, target: Target, size: Resolve) -> Demand:
    n, depths = size(kernel.n), [size(factors.k) for factors in kernel.products]
    blocking = plan_blocking(kernel, target, size(kernel.m), n, [*depths])
    entries, m, for_rows = row_demand(kernel, size, blocking.rows)
    if isinstance(kernel.grouping, GroupedDepth):
        depths = [ceil_div(depth, max(entries, 1)) for depth in depths]
    parts = [part for depth in blocking.depths for part in blocking.scratch_parts(depth)]
    multiplying = sum(depths) * (m + 6) / (2 * target.lanes(kernel.dtype))
    finishing = m * cycles_per_element(kernel.body)
    cost = int(entries * n * (multiplying + finishing))
    units = entries * ceil_div(m, blocking.rows) * blocking.panels * blocking.slices
    return Demand(units, cost, scratch_bytes(kernel.dtype, *parts) + for_rows, streams=m <= STREAMED_ROWS)


def generate(code: KernelCode, kernel: ProductKernel) -> None:
    m, n = code.size(kernel.m), code.size(kernel.n)
    planned = plan_blocking(kernel, code.target, m, n, [code.size(factors.k) for factors in kernel.products])
    scratch = [[code.scratch(kernel.dtype, part) for part in planned.scratch_parts(depth)] for depth in planned.depths]
    packed = all(_is_packed_across(factors.right) and not factors.nesting for factors in kernel.products)
    for rows, start, stop in own_row_blocks(code, kernel, planned.rows, planned.panels * planned.slices):
        streamed: Condition = rows.sharing <= STREAMED_ROWS if packed else False
        blocking = _for_group(code, kernel, planned, rows, streamed)
        products = [_ProductWriter(code, kernel, blocking, number, own, rows) for number, own in enumerate(scratch)]
        for panel, panels, first, height in _pieces(code, blocking, start, stop, rows.height, streamed):
            left = panel * blocking.width
            columns = smaller(panels * blocking.width, n - left)
            block = Patch(rows.entry, rows.top + first, height, panel, panels, left, columns, rows.numbers)
            _compute_block(code, kernel, blocking, products, block, streamed)


def _is_packed_across(right: Ref) -> bool:
    return right.panel_axis == len(right.strides) - 1


def _for_group(
    code: KernelCode, kernel: ProductKernel, planned: Blocking, rows: ProductRows, streamed: Condition
) -> Blocking:
    """A grouped product is planned as if one group had everything, which leaves room for any of them."""
    if isinstance(kernel.grouping, GroupedRows):
        panels = planned.block_panels
        return planned._replace(block_panels=select(streamed, in_whole_streams(panels), panels))
    if isinstance(kernel.grouping, GroupedDepth):
        _, depth = _stretch_of_depth(code, kernel.grouping, rows)
        return planned._replace(depth_blocks=larger(ceil_div(depth, planned.depths[0]), 1))
    return planned


def _stretch_of_depth(code: KernelCode, grouping: GroupedDepth, rows: ProductRows) -> tuple[Index, Index]:
    """The start and the length of a group's."""
    start, stop = [code.pointer(grouping.starts).at(rows.entry[0] + after).load() for after in range(2)]
    return start, stop - start


def _pieces(
    code: KernelCode, blocking: Blocking, start: Index, stop: Index, height: Index, streamed: Condition
) -> Iterator[tuple[Index, Index, Index, Index]]:
    """The first panel, the panels, the first row and the rows of each block. At its ends a task may share a panel."""
    slices, tiles, position = blocking.slices, ceil_div(height, blocking.tile_rows), Variable(code.index(start))
    for _ in code.repeat_while(lambda: position.get() < stop):
        panel, first_slice = position.get() // slices, position.get() % slices
        remaining = stop - position.get()
        stop_slice = smaller(first_slice + remaining, slices)
        panels_left = select(first_slice > 0, 1, larger(remaining // slices, 1))
        blocks_left = ceil_div(panels_left, blocking.block_panels)
        evened_out = ceil_div(panels_left, blocks_left)
        panels = select(streamed, smaller(panels_left, blocking.block_panels), evened_out)
        position.set(position.get() + panels * (stop_slice - first_slice))
        edges = first_slice, stop_slice
        top, bottom = [smaller(tiles * edge // slices * blocking.tile_rows, height) for edge in edges]
        yield (panel, panels, 0, height) if is_static(slices, 1) else (panel, panels, top, bottom - top)


def _compute_block(
    code: KernelCode,
    kernel: ProductKernel,
    blocking: Blocking,
    products: list[_ProductWriter],
    block: Patch,
    streamed: Condition,
) -> None:
    rounds = select(streamed, 1, blocking.depth_blocks)
    for depth_block in code.range(0, rounds):
        for _ in code.when(~streamed if isinstance(streamed, Val) else not streamed):
            for item in products:
                for own_block in item.blocks_in_round(depth_block):
                    item.pack_block(block, own_block)
        for row, rows in code.blocks(0, block.height, select(streamed, STREAMED_ROWS, blocking.tile_rows)):
            results = [item.results.at(0 if item.is_shallow else select(rounds > 1, row, 0)) for item in products]
            for _ in code.when(depth_block + 1 >= rounds):
                prefetch_epilogue(code, kernel, block, row, rows)
            for streaming in code.branches(streamed):
                for item, result in zip(products, results):
                    if streaming:
                        item.stream(block, result)
                        continue
                    for own_block in item.blocks_in_round(depth_block):
                        item.sweep(block, own_block, row, rows, result)
            for _ in code.when(depth_block + 1 >= rounds):
                finish(code, kernel, block, row, rows, results)


class _ProductWriter:
    """One of a kernel's products, for one block of rows."""

    def __init__(
        self,
        code: KernelCode,
        kernel: ProductKernel,
        blocking: Blocking,
        number: int,
        parts: list[Pointer],
        rows: ProductRows,
    ) -> None:
        self._code, self._blocking, self._width = code, blocking, blocking.width
        left, self._stored, k, _, nesting = kernel.products[number]
        self._k, self._m, self._depth = code.size(k), rows.sharing, blocking.depths[number]
        self._left, self._right = rows.lefts[number], matrix_of(code, self._stored, rows.entry)
        if isinstance(kernel.grouping, GroupedDepth):
            first, self._k = _stretch_of_depth(code, kernel.grouping, rows)
            self._left, self._right = self._left.at(0, first), self._right.at(first)
        self._in_pairs = in_pairs(kernel, kernel.products[number], code.target)
        self._block, self._strip = [part._replace(dtype=BFLOAT16) if self._in_pairs else part for part in parts[:2]]
        self.results = Matrix(parts[2], blocking.result_columns, 1)
        self._packed_across = _is_packed_across(self._stored)
        self._ready = self._packed_across and self._stored.dtype == self._block.dtype
        self._packs_left = packs_left(kernel, kernel.products[number], code.target)
        self._nested = nesting and NestedMatrix(code, self._left.start, left, nesting, parts[1])
        is_one_panel = kernel.n == self._width and self._stored.strides[-2:] == (self._width, 1)
        is_plain = self._stored.dtype == kernel.dtype and self._stored.panel_axis is None and not self._stored.blocks
        self._in_place = weighs_rows(kernel, code.target)
        self._ready |= self._in_place or (is_one_panel and is_plain)
        self.is_shallow = isinstance(self._k, int) and isinstance(self._depth, int) and self._k <= self._depth

    def blocks_in_round(self, round_: Index) -> Iterator[Index]:
        """Which block of its depth it takes, if any. A shallow product waits for the last round, and so stays in L1."""
        if not self.is_shallow:
            yield round_
            return
        for _ in self._code.when(round_ + 1 >= self._blocking.depth_blocks):
            yield 0

    def _depth_range(self, depth_block: Index) -> tuple[Index, Index]:
        """Where a block of the depth starts, and how deep it is."""
        k, depth, blocks = self._k, self._depth, self._blocking.depth_blocks
        if isinstance(k, int) and isinstance(depth, int) and isinstance(blocks, int) and blocks * depth == k:
            return depth_block * depth, depth
        return depth_block * depth, smaller(larger(k - depth_block * depth, 0), depth)

    def pack_block(self, block: Patch, depth_block: Index) -> None:
        code, width, right = self._code, self._width, self._right
        (start, depth), size = self._depth_range(depth_block), self._depth * width
        if self._nested:
            self._nested.find_offsets(start, depth)
        if self._ready:
            return
        if self._stored.blocks:
            self._dequantise_block(block, start, depth)
            return
        if self._stored.panel_axis is None:
            pack_matrix(code, self._block, width, right.at(start, block.left), depth, block.columns, size)
            return
        for panel in code.range(0, block.panels):
            target = self._block.at(panel * size)
            if self._packed_across:
                widen_panel(code, target, width, right.at(start, block.panel + panel).start, depth)
            else:
                left = panel * width
                self._pack_transposed(target, right.at(start // width, block.left + left), depth, block.columns - left)

    def _pack_transposed(self, target: Pointer, source: Matrix, depth: Index, columns: Index) -> None:
        """One panel of a weight that was packed for the forward product. A row of `source` is one of its panels."""
        code, width = self._code, self._width
        if source.start.dtype != BFLOAT16:

            def line(j: Index) -> Pointer:
                return source.at(0, smaller(j, columns - 1)).start

            pack_lines(code, target, width, line, depth, 1, lambda k: k // width * source.row_stride + k % width)
            return
        # Transposing whole words leaves each pair side by side in a plain row.
        square = Pointer(code.allocate(f"[{width * width} x i16], align {CACHE_LINE}"), BFLOAT16)
        for first, count in code.blocks(0, depth, width):

            def pairs(j: Index, first: Index = first) -> Pointer:
                return source.at(first // width, smaller(j, (columns - 1) // 2) * 2).start._replace(dtype=INT32)

            pack_lines(code, square._replace(dtype=INT32), width // 2, pairs, width, 1)
            pack_rows(code, target.at(first * width), width, 0, Matrix(square, width, 1), count, width)

    def _dequantise_block(self, block: Patch, start: Index, depth: Index) -> None:
        """For the transposed product, in which the depth runs along the weight's outputs."""
        code, width, weights = self._code, self._width, QuantisedMatrix(self._code, self._stored)
        *batch, down, _ = code.sizes(self._stored.strides)
        count, corner = min(width, SMALLEST_GROUP), dot(block.entry, batch) + start * down
        for column in code.range(0, block.panels * width, count):
            target = Matrix(self._block.at(column // width * (self._depth * width) + column % width), width, 1)
            first = corner + block.left + smaller(column, block.columns - count)
            dequantise_outputs(code, weights, first, down, depth, count, target)

    def sweep(self, block: Patch, depth_block: Index, row: Index, rows: Index, result: Matrix) -> None:
        """One strip of rows times the whole block."""
        start, depth = self._depth_range(depth_block)
        left = self._left.at(block.top + row, start)
        if self._packs_left:
            left = self._pack_strip(left, rows, depth)
        panels = Matrix(self._block, self._width, self._depth * self._width)
        if self._in_place:
            panels = Matrix(self._right.at(start, block.left).start, self._right.row_stride, self._width)
        elif self._ready:
            panels = self._right.at(start, block.panel)
        only_row = not self._packed_across and is_static(self._m, 1)
        tile, streams = (1, STREAMS) if only_row else (self._blocking.tile_rows, 1)
        for panel in self._code.range(0, block.panels, streams):
            sources = [panels.at(0, smaller(panel + i, block.panels - 1)).start for i in range(streams)]
            ahead = (
                self._to_the_right(sources[0]) if self._in_place else self._next_block(block, depth_block, row, panel)
            )
            step = self._tile(left, tile, rows, sources, depth, result.at(0, panel * self._width), depth_block, ahead)
            if self._nested:
                self._nested.multiply(step, block.top + row)
            elif tile > 1 and self._fetches_next_strip(left):
                step._replace(next_strip=tile * left.row_stride).multiply(self._code)
            else:
                step.multiply(self._code)

    def _fetches_next_strip(self, left: Matrix) -> bool:
        """Not if it would land in L1 with all its rows in one set, where it would push out the strip in use."""
        stride = left.row_stride
        shares_a_set = isinstance(stride, int) and stride * left.start.dtype.itemsize % _L1_WAY_BYTES == 0
        return is_static(left.column_stride, 1) and not (shares_a_set and self._code.target.prefetches_only_into_l1)

    def _to_the_right(self, panel: Pointer) -> Prefetch:
        """Further along the rows that a tile reads in place."""
        size = panel.dtype.itemsize
        starts = [panel.at(_COLUMNS_AHEAD + column) for column in range(0, self._width, CACHE_LINE // size)]
        return Prefetch(starts, Tile.unrolled(1), self._right.row_stride * size)

    def _next_block(self, block: Patch, depth_block: Index, row: Index, panel: Index) -> Prefetch | None:
        """While the strips sweep a panel, they take turns to fetch the one that will be in its place."""
        if not self._packed_across:
            return None
        deeper, size = depth_block + 1 < self._blocking.depth_blocks, self._stored.dtype.itemsize
        start = select(deeper, (depth_block + 1) * self._depth, 0)
        number = select(deeper, 0, block.panels) + block.panel
        rounds = self._depth // (Tile.unrolled(1) * rows_per_word(self._block.dtype))
        turn = row // self._blocking.tile_rows * rounds * (CACHE_LINE // size) % (self._depth * self._width)
        return Prefetch([self._right.at(start, number + panel).start.at(turn)], 1)

    def _tile(
        self,
        left: Matrix,
        tile: int,
        rows: Index,
        panels: list[Pointer],
        depth: Index,
        result: Matrix,
        depth_block: Index,
        prefetch: Prefetch | None,
    ) -> Tile:
        width, accumulate = self._width, depth_block > 0
        stride = self._right.row_stride if self._in_place else width
        return Tile(left, tile, rows, panels, stride, depth, result, accumulate, prefetch, width, self._in_pairs)

    def _pack_strip(self, left: Matrix, rows: Index, depth: Index) -> Matrix:
        code, tile = self._code, self._blocking.tile_rows
        whole: Condition = rows >= tile if is_static(left.row_stride, 1) else False
        for contiguous in code.branches(whole):
            if not contiguous:
                pack_lines(
                    code,
                    self._strip,
                    STRIP_LANES,
                    lambda j: left.at(smaller(j, rows - 1)).start,
                    depth,
                    left.column_stride,
                )
                continue
            for k, sources in rows_in_words(code, left.transposed, depth, self._strip):
                for source in sources:
                    source.at(3 * tile * 4 // source.dtype.itemsize).prefetch(level=1)
                for first in range(0, tile, 4):
                    copy_words(sources, first, min(tile - first, 4), self._strip.at(k * STRIP_LANES), first)
        return Matrix(self._strip, rows_per_word(self._strip.dtype), STRIP_LANES)

    def stream(self, block: Patch, result: Matrix) -> None:
        """All the rows, which are few, times the block as it is stored."""
        code, m = self._code, self._m
        vectors = code.target.tile_vectors
        for single in code.branches(m <= 1):
            if single:
                # One sequential stream is read fastest. More are only for enough chains of multiply-adds.
                self._stream(block, result, 1, STREAMS if vectors < 4 else 1)
                continue
            tall = code.target.tile_rows
            for short in code.branches(ceil_div(m, _SHORT_TILE) * _SHORT_TILE < ceil_div(m, tall) * tall):
                self._stream(block, result, _SHORT_TILE if short else tall, 1)

    def _stream(self, block: Patch, result: Matrix, tile: int, streams: int) -> None:
        code, left, right = self._code, self._left, self._right
        for panel in code.range(0, block.panels, streams):
            for depth_block in code.range(0, self._blocking.depth_blocks):
                start, depth = self._depth_range(depth_block)
                numbers = [block.panel + smaller(panel + i, block.panels - 1) for i in range(streams)]
                sources = [right.at(start, number).start for number in numbers]
                for row, rows in code.blocks(0, self._m, tile) if tile > 1 else [(0, self._m)]:
                    target = result.at(row, panel * self._width)
                    ahead = self._look_ahead(sources, depth, tile, row)
                    strip = left.at(row, start)
                    if self._in_pairs and self._packs_left:
                        strip = self._pack_strip(strip, rows, depth)
                    self._tile(strip, tile, rows, sources, depth, target, depth_block, ahead).multiply(code)

    def _look_ahead(self, sources: list[Pointer], depth: Index, tile: int, row: Index) -> Prefetch:
        """One strip fetches just ahead of itself. Several share out the next panel, so that memory is never idle."""
        size, strips = self._stored.dtype.itemsize, ceil_div(self._m, tile) if tile > 1 else 1
        lines = Tile.unrolled(len(sources)) * self._width * size * rows_per_word(self._stored.dtype) // CACHE_LINE
        extent = depth * self._width
        distance = select(strips > 1, extent + row // tile * extent // strips, _LOOK_AHEAD_BYTES // size)
        return Prefetch([source.at(distance) for source in sources], lines, ceil_div(CACHE_LINE, strips))
