"""Which weights to keep in panels, and how a logical access reads them there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from einloom._compiler.lowering.access import Access, Buffer, merged
from einloom._compiler.lowering.fusion import Group
from einloom._compiler.lowering.nodes import Node, Product
from einloom._ir.extents import lower_bound, product, upper_bound
from einloom._ops.indexing import Gather
from einloom._storage.dtypes import BFLOAT16, DType
from einloom._storage.layouts import Panels

# Packing pays where a product is bound by reading the weight. With more rows, packing on the fly is as good.
_FEW_ROWS = 96
_SMALLEST_PACKED = 1 << 12


PanelWidth: TypeAlias = Callable[[DType], int]  # for products with results of that dtype


class Paneled(NamedTuple):
    """Along `axis`, element `i` is at `i // width * stride + i % width`; the other axes are strided as usual.

    Pairs of bfloat16 are addressed as if they were not interleaved, and the kernel makes up for it.
    """

    access: Access
    axis: int
    width: int


def in_panels(node: Node, position: int, layout: Panels, panel_width: PanelWidth) -> Paneled | None:
    """How the node reads an operand that is stored in `layout`, or None if it cannot."""
    window = _stack_in_panels if _groups_rows(node) else _window_in_panels
    for across, down in _matrix_axes(node, position, layout, panel_width):
        if paneled := window(node.reads[position], across, down, layout):
            return paneled
    return None


def _groups_rows(node: Node) -> bool:
    return isinstance(node.primitive, Product) and node.primitive.groups_rows


def _matrix_axes(node: Node, position: int, layout: Panels, panel_width: PanelWidth) -> list[tuple[int, int]]:
    """The ways in which the node's kernel could take two axes of the operand as the panels' outputs and depth."""
    primitive, dtype, rank = node.primitive, node.writes[0].dtype, len(node.reads[position].shape)
    if isinstance(primitive, Product) and position == 1 and layout.width == panel_width(dtype):
        return [(rank - 1, rank - 2), (rank - 2, rank - 1)]
    if isinstance(primitive, Gather) and position == 0 and rank == 2:
        return [(primitive.axis, 1 - primitive.axis)]
    return []


def _window_in_panels(access: Access, across: int, down: int, layout: Panels) -> Paneled | None:
    """If the access is a static window of the matrix, which starts at a panel and cuts no pair."""
    outputs, depth = access.shape[across], access.shape[down]
    if not (isinstance(access.offset, int) and isinstance(outputs, int) and isinstance(depth, int)):
        return None
    if layout.outputs_first:
        logical_strides = {across: layout.depth, down: 1}
        first_output, first_depth = divmod(access.offset, layout.depth)
    else:
        logical_strides = {across: 1, down: layout.outputs}
        first_depth, first_output = divmod(access.offset, layout.outputs)
    axes = range(len(access.shape))
    if access.strides != tuple(logical_strides.get(axis, 0) for axis in axes):
        return None

    inside = first_output + outputs <= layout.outputs and first_depth + depth <= layout.depth
    cuts_pair = layout.paired and first_depth % 2 != 0
    if not inside or first_output % layout.width or cuts_pair:
        return None
    packed_strides = {across: layout.padded_depth * layout.width, down: layout.width}
    moved = access._replace(
        offset=first_output * layout.padded_depth + first_depth * layout.width,
        strides=tuple(packed_strides.get(axis, 0) for axis in axes),
    )
    return Paneled(moved, across, layout.width)


def _stack_in_panels(stack: Access, across: int, down: int, layout: Panels) -> Paneled | None:
    """If each matrix along the first axis is such a window, and they are evenly spaced in the panels too."""
    if not isinstance(count := stack.shape[0], int):
        return None
    numbers = 0, min(1, count - 1), count - 1
    first, second, last = [_window_in_panels(stack.window(0, number, 1), across, down, layout) for number in numbers]
    if first is None or second is None or last is None:
        return None
    start, step = first.access.offset, second.access.offset - first.access.offset
    if last.access.offset != start + step * (count - 1):
        return None
    return first._replace(access=first.access.laid_out(stack.shape, (step, *first.access.strides[1:])))


class Packing(NamedTuple):
    """Which of a program's buffers are in panels."""

    packed: Mapping[Buffer, Panels]
    panel_width: PanelWidth
    for_cpu: bool  # and not for a BLAS library, which has no panels

    def read(self, node: Node, position: int) -> Paneled | None:
        """How the node reads an operand, if that is in panels."""
        layout = self.packed.get(node.reads[position].buffer)
        return None if layout is None else in_panels(node, position, layout, self.panel_width)


class LayoutChooser:
    """Knows every read of every buffer in a program."""

    def __init__(self, groups: Sequence[Group], panel_width: PanelWidth | None) -> None:
        self.panel_width: PanelWidth = panel_width or (lambda _: 1)
        self._for_cpu = panel_width is not None
        self._reads: dict[Buffer, list[tuple[Node, int]]] = {}
        for node, position, access in _all_reads(groups):
            if isinstance(access.source, Buffer):
                self._reads.setdefault(access.source, []).append((node, position))

    def packing(self, packed: Mapping[Buffer, Panels]) -> Packing:
        return Packing(packed, self.panel_width, self._for_cpu)

    def constants(self) -> list[Buffer]:
        return [buffer for buffer in self._reads if buffer.constant is not None]

    def choose(self, buffer: Buffer, current: Panels | None, may_repack: bool) -> Panels | None:
        """The layout in which the program will read a buffer that is now in `current`."""
        layout = current or (self._worth_packing(buffer) if may_repack else None)
        if layout is None:
            return None
        reads = self._reads.get(buffer, [])
        return layout if all(in_panels(node, position, layout, self.panel_width) for node, position in reads) else None

    def _worth_packing(self, buffer: Buffer) -> Panels | None:
        products = [(node, at) for node, at in self._reads.get(buffer, []) if isinstance(node.primitive, Product)]
        # A weight that is also read transposed is being trained through, and may be a new one each call.
        wanted = {natural_panels(node, self.panel_width) if position == 1 else None for node, position in products}
        few_rows = any(has_few_rows(node) for node, _ in products)
        return wanted.pop() if len(wanted) == 1 and few_rows else None


def natural_panels(product: Node, panel_width: PanelWidth) -> Panels | None:
    """Those in which a product would like all the memory of its right operand."""
    right = product.reads[1]
    size = right.buffer.size
    if not isinstance(size, int) or size < _SMALLEST_PACKED:
        return None
    width, paired = panel_width(product.writes[0].dtype), right.buffer.dtype == BFLOAT16
    match right.strides[-2:]:
        case (1, int(depth)) if depth > 1 and size % depth == 0 and size // depth >= width:
            return Panels(size // depth, depth, width, outputs_first=True, paired=paired)
        case (int(outputs), 1) if outputs >= width and size % outputs == 0:
            return Panels(outputs, size // outputs, width, outputs_first=False, paired=paired)
    return None


def has_few_rows(product: Node) -> bool:
    return _fewest_rows(product) <= _FEW_ROWS


def _fewest_rows(node: Node) -> int:
    """That may share a product's right operand."""
    left, right, *_ = node.reads
    if _groups_rows(node):
        return lower_bound(product(left.shape[:-1])) // upper_bound(right.shape[0])
    assert isinstance(node.primitive, Product)
    return lower_bound(merged(node.writes[0], node.primitive.runs).shape[-2])


def _all_reads(groups: Sequence[Group]) -> Iterator[tuple[Node, int, Access]]:
    for group in groups:
        yield from _all_reads(group.body) if group.body else group.reads()
