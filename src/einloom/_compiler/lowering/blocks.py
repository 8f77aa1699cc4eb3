"""Which reads of a quantised buffer a kernel can make as it is. Such a buffer is `[outputs, depth]`, row by row."""

from __future__ import annotations

from collections.abc import Iterable

from einloom._compiler.lowering.access import Access, at_index_0, fresh
from einloom._compiler.lowering.nodes import DequantiseRows, RegionWriter
from einloom._ir.extents import Extent
from einloom._ops.rules import other_axes
from einloom._ops.shapes import inverse
from einloom._storage.dtypes import FLOAT32


def in_whole_blocks(access: Access, along: int) -> bool:
    """Whether the axis `along` walks whole blocks of one output, and every other axis moves between outputs."""
    blocks = access.blocks
    if blocks is None or access.strides[along] != 1 or not isinstance(length := access.shape[along], int):
        return False
    between_outputs = [access.strides[axis] for axis in other_axes(len(access.shape), [along])]
    if not (_multiples(between_outputs, blocks.depth) and _multiples([length, access.offset], blocks.format.block)):
        return False
    first = access.offset - access.offset // blocks.depth * blocks.depth
    return isinstance(first, int) and first + length <= blocks.depth


def _multiples(extents: Iterable[Extent], unit: int) -> bool:
    return all(extent // unit * unit == extent for extent in extents)


def gather_rows(writer: RegionWriter, table: Access, indices: Access, axis: int) -> Access | None:
    """A gather of whole outputs from a quantised table, as of embeddings. None for any other."""
    if table.blocks is None:
        return None
    starts, rank = at_index_0(table, indices, axis), len(indices.shape)
    along = next((own for own in range(rank) if starts.strides[own] == 1), None)
    if along is None or indices.strides[along] != 0 or starts.shape[along] != table.blocks.depth:
        return None
    if not (in_whole_blocks(starts, along) and _multiples([table.strides[axis]], table.blocks.depth)):
        return None
    rows = other_axes(rank, [along])
    result = fresh(FLOAT32, indices.select([*rows, along]).shape)
    reads = starts.select(rows), writer.stored(indices.select(rows), narrower=True)
    writer.add_as_it_is(DequantiseRows(table.shape[axis], table.strides[axis]), reads, result)
    return result.select(inverse([*rows, along]))._replace(dtype=table.dtype)
