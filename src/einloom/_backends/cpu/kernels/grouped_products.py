"""Products in which each row names its matrix. Neighbours that name the same one share a register tile.

Each result is one chain of multiply-adds in order of depth, so neither other rows nor zeros that pad the depth change
it. The matrices are read as they lie, which suits small ones such as an adapter's.
"""

from __future__ import annotations

from collections.abc import Sequence

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import Code, Index, Val, Variable, fitting, larger, select, smaller
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, widened
from einloom._backends.cpu.kernels.runs import add_outer_product, equal_runs, rows_of_tile
from einloom._backends.cpu.kernels.tiles import Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import GroupedProductKernel
from einloom._integers import ceil_div

_BLOCK_ROWS, _BLOCK_COLUMNS = 24, 512


def demand(kernel: GroupedProductKernel, target: Target, size: Resolve) -> Demand:
    m, k, n = size(kernel.m), size(kernel.k), size(kernel.n)
    units = ceil_div(m, _BLOCK_ROWS) * ceil_div(n, _BLOCK_COLUMNS)
    return Demand(units, (m + 6) * k * ceil_div(n, target.lanes(kernel.output.dtype)))


def generate(code: KernelCode, kernel: GroupedProductKernel) -> None:
    m, k, n, choices = code.sizes([kernel.m, kernel.k, kernel.n, kernel.choices])
    left, result = (Matrix(code.pointer(ref), *code.sizes(ref.strides)) for ref in (kernel.rows, kernel.output))
    matrix_stride, *strides = code.sizes(kernel.matrices.strides)
    lanes, tallest = code.target.lanes(result.start.dtype), code.target.tile_rows
    widths = fitting([code.target.panel_width(result.start.dtype), lanes, lanes // 2, 1], n)

    def group_of(row: Index) -> Val:
        return code.pointer(kernel.groups).at(row * code.size(kernel.groups.strides[0])).load()

    for row_block, column_block in code.own_units([ceil_div(m, _BLOCK_ROWS), ceil_div(n, _BLOCK_COLUMNS)]):
        top, side = row_block * _BLOCK_ROWS, column_block * _BLOCK_COLUMNS
        for first, height in equal_runs(code, group_of, top, smaller(top + _BLOCK_ROWS, m), tallest):
            group = group_of(first)
            start = code.pointer(kernel.matrices).at(larger(smaller(group, choices - 1), 0) * matrix_stride)
            depth = select((group < 0) | (group >= choices), 0, k)
            for column, width in code.spans(smaller(n - side, _BLOCK_COLUMNS), widths):
                matrix = Matrix(start, *strides).at(0, side + column)
                for rows in rows_of_tile(code, height, (tallest, 1)):
                    sources = [left.at(first + row).start for row in rows]
                    targets = [result.at(first + row, side + column).start for row in rows]
                    code.outline(_multiply, sources, matrix, depth, targets, width)


def _multiply(
    code: Code, rows: Sequence[Pointer], matrix: Matrix, depth: Index, results: Sequence[Pointer], width: int
) -> None:
    dtype = results[0].dtype
    sums = [Variable(code.constant(0, IN_REGISTER[dtype], width)) for _ in rows]
    for k in code.range(0, depth):
        add_outer_product(sums, rows, k, widened(matrix.at(k).start.load(width, matrix.column_stride), dtype))
    for result, total in zip(results, sums):
        result.store(total.get())
