"""The blocks of rows that one task of a product works on, whether it is in floats or in integers.

In a grouped product a block is some rows of one group. They are copied together first, which costs little beside
multiplying them, and leaves the tiles with nothing to know about groups.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from einloom._backends.cpu.kernels.calling import KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import Index, dot, fitting, is_static, larger, product, smaller, unravel
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.epilogues import Patch, finish, matrix_of
from einloom._backends.cpu.kernels.tiles import CACHE_LINE, Matrix
from einloom._compiler.lowering.kernels import Factors, GroupedRows, ProductKernel, record_words
from einloom._compiler.lowering.terms import Ref, Size
from einloom._integers import ceil_div
from einloom._ops.block_rounding import RUN

_MATRIX_IN_ROWS = 4  # what it costs to read a group's matrix, however few its rows are


class ProductRows(NamedTuple):
    entry: list[Index]
    top: Index
    height: Index
    sharing: Index  # how many rows take the same right operand; if they are few, this block has them all
    lefts: list[Matrix]  # of each product
    numbers: Pointer | None = None  # for each row of `lefts`, its row in the result, if that is another


class RowDemand(NamedTuple):
    """How a kernel's rows fall to its right operands. For a grouped product it is an estimate."""

    matrices: int
    rows: int  # for each
    scratch: int


def row_demand(kernel: ProductKernel, size: Resolve, block_rows: int) -> RowDemand:
    matrices, m = product([size(extent) for extent in kernel.batch]), size(kernel.m)
    assert isinstance(matrices, int)
    if not isinstance(kernel.grouping, GroupedRows):
        return RowDemand(matrices, m, 0)
    used = max(min(matrices, m), 1)  # even with no groups there are zeros to write
    parts = [
        scratch_bytes(ref.dtype, block_rows * _padded(ref, size(length))) for ref, length in _lefts(kernel).items()
    ]
    return RowDemand(used, ceil_div(m, used), sum(parts))


def own_row_blocks(
    code: KernelCode, kernel: ProductKernel, block_rows: Index, units: Index
) -> Iterator[tuple[ProductRows, Index, Index]]:
    """Each of this task's blocks, with the start and the stop of its share of the block's `units` of work."""
    if isinstance(kernel.grouping, GroupedRows):
        yield from _blocks_of_groups(code, kernel, kernel.grouping, block_rows, units)
        return
    m = code.size(kernel.m)
    blocks = ceil_div(m, block_rows)
    grid = [*code.sizes(kernel.batch), blocks, units]
    for (*entry, number), start, stop in code.runs(*code.share(product(grid)), grid):
        top = number * block_rows
        height = m if is_static(blocks, 1) else smaller(m - top, block_rows)
        lefts = [matrix_of(code, factors.left, entry) for factors in kernel.products]
        yield ProductRows(entry, top, height, m, lefts), start, stop


def _blocks_of_groups(
    code: KernelCode, kernel: ProductKernel, grouping: GroupedRows, block_rows: Index, units: Index
) -> Iterator[tuple[ProductRows, Index, Index]]:
    """Tasks get equal shares of the cost, in which each unit of a group weighs as much as the group's rows."""
    lengths = {ref: code.size(length) for ref, length in _lefts(kernel).items()}
    copies = {
        ref: Matrix(code.scratch(ref.dtype, block_rows * _padded(ref, length)), _padded(ref, length), 1)
        for ref, length in lengths.items()
    }
    numbers, starts, used = map(code.pointer, grouping.order)
    (count,), used_count = code.sizes(kernel.batch), used.load()
    grouped_rows = starts.at(count).load()
    _finish_with_zeros(code, kernel, numbers.at(grouped_rows), code.size(kernel.m) - grouped_rows)

    share = code.share((grouped_rows + used_count * _MATRIX_IN_ROWS) * units)
    for place in code.range(0, used_count):
        group = used.at(place + 1).load()
        first, last = starts.at(group).load(), starts.at(group + 1).load()
        cost_before, rows = (first + place * _MATRIX_IN_ROWS) * units, last - first
        start, stop = [smaller(ceil_div(larger(e - cost_before, 0), rows + _MATRIX_IN_ROWS), units) for e in share]
        for _ in code.when(start < stop):
            for top, height in code.blocks(first, last, ceil_div(rows, ceil_div(rows, block_rows))):
                for row in code.range(0, height):
                    position = unravel(numbers.at(top + row).load(), code.sizes(grouping.shape))
                    for ref, copy in copies.items():
                        source = code.pointer(ref).at(dot(position, code.sizes(ref.strides)))
                        _copy(code, source, copy.at(row).start, lengths[ref])
                lefts = [copies[factors.left] for factors in kernel.products]
                yield ProductRows([group], 0, height, height, lefts, numbers.at(top)), start, stop


def _finish_with_zeros(code: KernelCode, kernel: ProductKernel, numbers: Pointer, count: Index) -> None:
    """This task's share of the rows that have no group."""
    first, last = code.share(count)
    patch = Patch([0], first, last - first, 0, 0, 0, code.size(kernel.n), numbers)
    finish(code, kernel, patch, 0, patch.height, None)


def _lefts(kernel: ProductKernel) -> dict[Ref, Size]:
    """Each left operand once, with the elements in one of its rows."""
    return {factors.left: _row_length(kernel, factors) for factors in kernel.products}


def _row_length(kernel: ProductKernel, factors: Factors) -> Size:
    if not kernel.in_integers:
        return factors.k
    assert isinstance(factors.k, int) and factors.right.blocks is not None
    return factors.k // RUN * record_words(factors.right.blocks.format)


def _padded(ref: Ref, length: Any) -> Any:
    """So that a tile's rows do not all fall into one set of the cache."""
    return length + CACHE_LINE // ref.dtype.itemsize


def _copy(code: KernelCode, source: Pointer, target: Pointer, length: Index) -> None:
    lanes = code.target.vector_bytes // source.dtype.itemsize
    for offset, count in code.spans(length, fitting([2 * lanes, 1], length)):
        target.at(offset).store_bits(source.at(offset).load_bits(count))
