"""Copying matrices into the panels that a register tile reads. Panels of bfloat16 are made of `pairs`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import I32, Code, Index, Val, is_static, smaller
from einloom._backends.cpu.kernels.elements import Pointer, decode, widened
from einloom._backends.cpu.kernels.pairs import half, interleaved, load_words, rows_per_word
from einloom._backends.cpu.kernels.tiles import Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import PackKernel
from einloom._compiler.lowering.terms import Argument, Ref


def demand(kernel: PackKernel, _: Target, __: Resolve) -> Demand:
    return Demand(kernel.layout.shape[0], math.prod(kernel.layout.shape))


def generate(code: KernelCode, kernel: PackKernel) -> None:
    layout, (count, depth, width) = kernel.layout, kernel.layout.shape
    source, target = [code.pointer(Ref(Argument(number), 0, kernel.dtype, ())) for number in range(2)]
    matrix = Matrix(source, 1, layout.depth) if layout.outputs_first else Matrix(source, layout.outputs, 1)
    first, last = code.share(count)
    columns, panels = smaller(last * width, layout.outputs) - first * width, target.at(first * depth * width)
    pack_matrix(code, panels, width, matrix.at(0, first * width), layout.depth, columns, depth * width)


def transposed(rows: list[Val]) -> list[Val]:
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
    rows = rows_per_word(panel.dtype)
    for first in code.range(0, width, side):
        lines = [line(first + j) for j in range(side)]
        for k, count in code.spans(depth, [side * rows, rows, 1]):
            offset = k * stride if offset_of is None else offset_of(k)
            square = [_fetch(source.at(offset), count, panel, stride) for source in lines]
            if rows > 1:
                square = [bits.viewed_as(I32) if count > 1 else bits.convert("zext", I32) for bits in square]
            for i, across in enumerate(transposed(square) if count == side * rows else [code.vector(square)]):
                panel.at((k + i * rows) * width + first * rows).store_bits(across)


def rows_in_words(code: Code, source: Matrix, depth: Index, panel: Pointer) -> Iterator[tuple[Index, list[Pointer]]]:
    """Each depth at which a row of the panel's words starts, and the source's rows that go into it."""
    rows = rows_per_word(panel.dtype)
    for k in code.range(0, depth, rows):
        yield k, [source.at(smaller(k + i, depth - 1) if i else k).start for i in range(rows)]


def copy_words(rows: list[Pointer], column: Index, count: int, panel_row: Pointer, lane: Index) -> None:
    parts = [_fetch(row.at(column), count, panel_row) for row in rows]
    panel_row.at(lane * len(rows)).store_bits(interleaved(*parts) if len(rows) > 1 else parts[0])


def pack_rows(
    code: Code, panels: Pointer, width: int, panel_size: Index, source: Matrix, depth: Index, columns: Index
) -> None:
    """Cut `source[:depth, :columns]`, whose rows are contiguous, into panels. Spare lanes repeat the last column."""
    whole = columns // width
    for k, rows in rows_in_words(code, source, depth, panels):
        target = panels.at(k * width)
        for panel in code.range(0, whole):
            copy_words(rows, panel * width, width, target.at(panel * panel_size), 0)
        for _ in code.when(whole * width < columns):
            for j in code.range(0, width):
                copy_words(rows, smaller(whole * width + j, columns - 1), 1, target.at(whole * panel_size), j)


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


def widen_panel(code: Code, target: Pointer, width: int, source: Pointer, depth: Index) -> None:
    """A panel of pairs gives an even number of rows, so `target` needs room for one more than an odd `depth`."""
    for k in code.range(0, depth, rows_per_word(source.dtype)):
        if rows_per_word(source.dtype) == 1:
            rows = [source.at(k * width).load(width)]
        else:
            rows = [half(load_words(source.at(k * width), width), number) for number in range(2)]
        for number, row in enumerate(rows):
            target.at((k + number) * width).store(widened(row, target.dtype))


def _fetch(source: Pointer, lanes: int, target: Pointer, stride: Index = 1) -> Val:
    bits = source.load_bits(lanes, stride)
    return bits if source.dtype == target.dtype else widened(decode(bits, source.dtype), target.dtype)
