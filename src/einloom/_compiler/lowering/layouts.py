"""Which weights to keep in panels, and how a logical access reads them there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from einloom._compiler.lowering.access import Access, Buffer
from einloom._compiler.lowering.dataflow import Node, Product
from einloom._compiler.lowering.fusion import Group
from einloom._ir.extents import lower_bound
from einloom._ops.indexing import Gather
from einloom._storage.block_formats import BLOCK
from einloom._storage.dtypes import BFLOAT16, FLOAT32, DType
from einloom._storage.layouts import Panels

# Packing pays where a product is bound by reading the weight. With more rows, packing on the fly is as good.
_FEW_ROWS = 96
_SMALLEST_PACKED = 1 << 12


PanelWidth: TypeAlias = Callable[[DType], int]  # for products with results of that dtype


class Packing(NamedTuple):
    """Which of a program's buffers are in panels."""

    packed: Mapping[Buffer, Panels]
    panel_width: PanelWidth


class Paneled(NamedTuple):
    """Along `axis`, element `i` is at `i // width * stride + i % width`; the other axes are strided as usual.

    Pairs of bfloat16 are addressed as if they were not interleaved, and the kernel makes up for it.
    """

    access: Access
    axis: int
    width: int
    format: str | None


def in_panels(node: Node, position: int, layout: Panels, panel_width: PanelWidth) -> Paneled | None:
    """How the node reads an operand that is stored in `layout`, or None if it cannot."""
    access = node.reads[position]
    rank = len(access.shape)
    if layout.format and (node.writes[0].dtype != FLOAT32 or layout.width != panel_width(FLOAT32)):
        return None
    if isinstance(node.primitive, Product) and position == 1 and layout.width == panel_width(node.writes[0].dtype):
        pairs = [(rank - 1, rank - 2), (rank - 2, rank - 1)]
    elif isinstance(node.primitive, Gather) and position == 0 and rank == 2:
        pairs = [(node.primitive.axis, 1 - node.primitive.axis)]
    else:
        return None
    if not isinstance(access.offset, int):
        return None
    if layout.outputs_first:
        steps, (output, depth) = (layout.depth, 1), divmod(access.offset, layout.depth)
    else:
        steps, (depth, output) = (1, layout.outputs), divmod(access.offset, layout.outputs)
    for across, down in pairs:
        outputs, depths = access.shape[across], access.shape[down]
        others = [stride for axis, stride in enumerate(access.strides) if axis not in (across, down)]
        if (access.strides[across], access.strides[down]) != steps or any(stride != 0 for stride in others):
            continue
        if not (isinstance(outputs, int) and isinstance(depths, int)) or output % layout.width:
            continue
        if (layout.format and (depth % BLOCK or depths % BLOCK)) or (layout.paired and depth % 2):
            continue
        if output + outputs <= layout.outputs and depth + depths <= layout.depth:
            strides = {across: layout.padded_depth * layout.width, down: layout.width}
            moved = access._replace(offset=output * layout.padded_depth + depth * layout.width)
            moved = moved._replace(strides=tuple(strides.get(axis, 0) for axis in range(rank)))
            return Paneled(moved, across, layout.width, layout.format)
    return None


class LayoutChooser:
    """Knows every read of every buffer in a program."""

    def __init__(self, groups: Sequence[Group], panel_width: PanelWidth | None) -> None:
        self.panel_width: PanelWidth = panel_width or (lambda _: 1)
        self._reads: dict[Buffer, list[tuple[Node, int]]] = {}
        for node, position, access in _all_reads(groups):
            if isinstance(access.source, Buffer):
                self._reads.setdefault(access.source, []).append((node, position))

    def constants(self) -> list[Buffer]:
        return [buffer for buffer in self._reads if buffer.constant is not None]

    def choose(self, buffer: Buffer, current: Panels | None, may_repack: bool) -> Panels | None:
        """The layout in which the program will read a buffer that is now in `current`."""
        reads = self._reads.get(buffer, [])
        layout = current
        if layout is not None and layout.width == 1:  # quantised rows
            layout = layout._replace(width=self.panel_width(FLOAT32))
        if layout is None and may_repack:
            # A weight that is also read transposed is being trained through, and may be a new one each call.
            products = [read for read in reads if isinstance(read[0].primitive, Product)]
            wanted = {self._natural(buffer, *read) for read in products}
            few_rows = any(lower_bound(node.reads[0].shape[-2]) <= _FEW_ROWS for node, _ in products)
            layout = wanted.pop() if len(wanted) == 1 and few_rows else None
        readable = layout and all(in_panels(node, position, layout, self.panel_width) for node, position in reads)
        return layout if readable else None

    def _natural(self, buffer: Buffer, node: Node, position: int) -> Panels | None:
        size = buffer.size
        if position != 1 or not isinstance(size, int) or size < _SMALLEST_PACKED:
            return None
        width, paired = self.panel_width(node.writes[0].dtype), buffer.dtype == BFLOAT16
        match node.reads[1].strides[-2:]:
            case (1, int(depth)) if depth > 1 and size % depth == 0 and size // depth >= width:
                return Panels(size // depth, depth, width, outputs_first=True, paired=paired)
            case (int(outputs), 1) if outputs >= width and size % outputs == 0:
                return Panels(outputs, size // outputs, width, outputs_first=False, paired=paired)
        return None


def _all_reads(groups: Sequence[Group]) -> Iterator[tuple[Node, int, Access]]:
    for group in groups:
        yield from _all_reads(group.body) if group.body else group.reads()
