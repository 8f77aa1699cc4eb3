"""The nodes that grouped products become.

A small step sorts the rows by group, and the product is then an ordinary one whose blocks of rows come from that order.
Its result stays in the caller's order, so epilogues fuse as they do with any product.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from einloom._compiler.lowering.access import Access, fresh, whole
from einloom._compiler.lowering.blocks import in_whole_blocks
from einloom._compiler.lowering.nodes import Grouping, IntegerProduct, Product, RegionWriter
from einloom._ir.extents import Extent, Shape, product
from einloom._ops.grouped import GroupedContract, GroupedOuter
from einloom._ops.indexing import Gather
from einloom._storage.dtypes import FLOAT32


def add_grouped_product(
    writer: RegionWriter, primitive: GroupedContract, rows: Access, matrices: Access, groups: Access
) -> Access:
    ordered = _depth_first(primitive, writer.stored(matrices, narrower=True))
    right = writer.reshaped(ordered, _merged_shape(primitive, ordered))
    result = fresh(primitive.dtype, groups.shape + ordered.shape[1 + len(primitive.summed) :])
    if primitive.one_chain:
        return _in_one_chain(writer, primitive, rows, right, groups, result)
    add = _in_integers if primitive.precision == "int8" else _in_floats
    left, its_axes = _distinct_rows(writer, rows, groups.shape, right.shape[1])
    grouping = Grouping(writer.sorted_rows(groups, right.shape[0]), along_depth=False)
    return add(writer, _GroupedOperands(left, (*groups.shape, right.shape[1]), its_axes, right, grouping), result)


class _GroupedOperands(NamedTuple):
    distinct_rows: Access
    left_shape: Shape  # `[*rows, k]`
    distinct_axes: Sequence[int]  # in that
    right: Access  # `[groups, k, n]`
    grouping: Grouping

    def reads(self, prepared_rows: Access, right: Access) -> tuple[Access, ...]:
        return prepared_rows.broadcast(self.left_shape, self.distinct_axes), right, *self.grouping.order

    def runs(self, result: Access) -> tuple[tuple[int, ...], ...]:
        return _runs(result.shape, first_row=0, first_column=len(self.left_shape) - 1)


def _in_floats(writer: RegionWriter, operands: _GroupedOperands, result: Access) -> Access:
    left, right = operands.distinct_rows, operands.right
    left = writer.dequantised(left) if left.strides[-1] == 1 or left.shape[-1] == 1 else writer.copy(left)
    transposes_blocks = result.dtype == FLOAT32 and in_whole_blocks(right, along=2)
    reads = operands.reads(left, right if transposes_blocks else writer.dequantised(right))
    return writer.add_as_it_is(Product(operands.runs(result), operands.grouping), reads, result)


def _in_integers(writer: RegionWriter, operands: _GroupedOperands, result: Access) -> Access:
    right, step = operands.right, _step_between_outputs(operands.right)
    assert right.blocks is not None and step is not None
    rounded = writer.rounded(operands.distinct_rows, right.blocks.format)

    def multiply(matrices: Access, target: Access) -> Access:
        primitive = IntegerProduct(operands.runs(target), operands.grouping)
        return writer.add_as_it_is(primitive, operands.reads(rounded, matrices), target)

    if step == 1:
        return multiply(right, result)
    # A panel's outputs are neighbours, so those in between are computed too. That costs far less than dequantising.
    (count, k, n), grid = right.shape, operands.left_shape[:-1]
    spanned = right.laid_out((count, k, (n - 1) * step + 1), (*right.strides[:2], right.blocks.depth))
    every_output = multiply(spanned, fresh(FLOAT32, (*grid, spanned.shape[2])))
    return writer.reshaped(every_output.window(len(grid), 0, n, step), result.shape)


def _in_one_chain(
    writer: RegionWriter, primitive: GroupedContract, rows: Access, right: Access, groups: Access, result: Access
) -> Access:
    m, (_, k, n) = product(groups.shape), right.shape
    left = whole(writer.contiguous(rows._replace(dtype=result.dtype)).buffer, (m, k))
    writer.add(primitive, [left, right, writer.reshaped(writer.stored(groups), (m,))], whole(result.buffer, (m, n)))
    return result


def fits_grouped_integer_product(primitive: GroupedContract, matrices: Access) -> bool:
    """Whether the matrices are in blocks along the depth, and their outputs evenly spaced."""
    ordered = _depth_first(primitive, matrices)
    right = ordered.reshape(_merged_shape(primitive, ordered))
    return right is not None and in_whole_blocks(right, along=1) and _step_between_outputs(right) is not None


def add_grouped_outer(
    writer: RegionWriter, primitive: GroupedOuter, left: Access, right: Access, groups: Access
) -> Access:
    """With both sides copied in the order of the groups, each group is a product over one stretch of the depth."""
    rank, m, count = len(groups.shape), product(groups.shape), primitive.count
    order = writer.sorted_rows(groups, count)

    def in_order(side: Access) -> Access:
        table = writer.reshaped(writer.stored(side, narrower=True), (m, product(side.shape[rank:])))
        numbers = order.numbers.broadcast(table.shape, [0])
        gathered = writer.add(Gather(0), [table, numbers], fresh(table.dtype, table.shape))
        return gathered.broadcast((count, *table.shape), [1, 2])

    shape = (count, *left.shape[rank:], *right.shape[rank:])
    runs = _runs(shape, first_row=1, first_column=1 + len(left.shape) - rank)
    reads = in_order(left).select([0, 2, 1]), in_order(right), *order
    return writer.add(Product(runs, Grouping(order, along_depth=True)), reads, fresh(primitive.dtype, shape))


def _runs(shape: Shape, first_row: int, first_column: int) -> tuple[tuple[int, ...], ...]:
    """A product's batch, rows and columns. An axis of one element has no stride, and so is in none of them."""
    edges = pairwise([0, first_row, first_column, len(shape)])
    return tuple(tuple(axis for axis in range(start, stop) if shape[axis] != 1) for start, stop in edges)


def _depth_first(primitive: GroupedContract, matrices: Access) -> Access:
    return matrices.select([0, *primitive.summed, *primitive.output_axes(len(matrices.shape))])


def _merged_shape(primitive: GroupedContract, depth_first: Access) -> Shape:
    count, *extents = depth_first.shape
    return count, product(extents[: len(primitive.summed)]), product(extents[len(primitive.summed) :])


def _distinct_rows(writer: RegionWriter, rows: Access, grid: Shape, depth: Extent) -> tuple[Access, list[int]]:
    """In memory, without the axes of the `grid` along which they only repeat; and where their axes are in all rows."""
    varying = [axis for axis, extent in enumerate(grid) if rows.strides[axis] != 0 or extent == 1]
    distinct = writer.stored(rows.select([*varying, *range(len(grid), len(rows.shape))]), narrower=True)
    return writer.reshaped(distinct, (*distinct.shape[: len(varying)], depth)), [*varying, len(grid)]


def _step_between_outputs(right: Access) -> int | None:
    """Of `[groups, k, n]` in blocks."""
    assert right.blocks is not None
    stride = right.blocks.depth if right.shape[2] == 1 else right.strides[2]
    return stride // right.blocks.depth if isinstance(stride, int) and stride > 0 else None
