"""The nodes that grouped products become."""

from __future__ import annotations

from einloom._compiler.lowering.access import Access, fresh, whole
from einloom._compiler.lowering.nodes import RegionWriter
from einloom._ir.extents import product
from einloom._ops.grouped import GroupedContract


def add_grouped_product(
    writer: RegionWriter, primitive: GroupedContract, rows: Access, matrices: Access, groups: Access
) -> Access:
    outputs = primitive.output_axes(len(matrices.shape))
    columns = tuple(matrices.shape[axis] for axis in outputs)
    m, k, n = map(product, (groups.shape, rows.shape[len(groups.shape) :], columns))
    ordered = writer.stored(matrices.select([0, *primitive.summed, *outputs]), narrower=True)
    reads = [
        whole(writer.contiguous(rows._replace(dtype=primitive.dtype)).buffer, (m, k)),
        writer.reshaped(ordered, (matrices.shape[0], k, n)),
        writer.reshaped(writer.stored(groups), (m,)),
    ]
    return whole(writer.add(primitive, reads, fresh(primitive.dtype, (m, n))).buffer, groups.shape + columns)
