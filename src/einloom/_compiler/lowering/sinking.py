"""Compute an elementwise result in the shape in which it is read, so that fusion need not store it.

Fusion joins a node to a reader that takes each element at its own position. A reshape, a transposition or a slice
between the two would prevent that, so the view moves to the node's operands:

    a = multiply(x, y)                     a = multiply(x as [64, n / 64], y as [64, n / 64])
    s = sum(a as [64, n / 64], 1)          s = sum(a, 1)

A result that is read in several slices is computed once for each, provided that this is no more work.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from einloom._compiler.lowering.access import Access, fresh, mergeable_runs, merged
from einloom._compiler.lowering.nodes import Copy, Node, Product
from einloom._ir.extents import Extent, largest_size, static_shape
from einloom._ops.elementwise import CheckIndex, Pointwise
from einloom._ops.indexing import Scatter
from einloom._ops.reducing import Reduce

_MOST_VIEWS = 4

_Read = tuple[Node, int]


def elementwise_reads(node: Node) -> Sequence[Access]:
    """The reads whose element is picked by the loop's own position, and so may be computed on the spot."""
    if isinstance(node.primitive, Copy | Scatter):
        return node.reads[:1]
    return node.reads if isinstance(node.primitive, Pointwise | Reduce) else ()


def is_elementwise_read(node: Node, position: int) -> bool:
    return position < len(elementwise_reads(node))


def sink_views(nodes: Sequence[Node], outputs: Iterable[object]) -> list[Node]:
    """The nodes that replace these, some of which it changes."""
    readers: dict[object, list[_Read]] = defaultdict(list)
    written: set[object] = set()
    staying = set(outputs)
    for node in nodes:
        for position, access in enumerate(node.reads):
            readers[access.source].append((node, position))
        staying.update(write.source for write in node.writes if write.source in written)
        written.update(write.source for write in node.writes)
    staying |= _anchored(nodes, readers)

    replaced = []
    for node in reversed(nodes):
        result = node.writes[0].source
        moved = None if result in staying else _as_read(node, readers[result])
        replaced += moved or [node]
        for position, access in enumerate(node.reads) if moved else ():
            others = [read for read in readers[access.source] if read != (node, position)]
            readers[access.source] = others + [(copy, position) for copy in moved or ()]
    return replaced[::-1]


def _anchored(nodes: Sequence[Node], readers: dict[object, list[_Read]]) -> set[object]:
    """The results that are better computed where they are: in a product's epilogue, or in a loop over rows."""
    anchored: dict[object, tuple[Extent, ...]] = {}  # with the shape of that kernel
    for node in nodes:
        result, shape = node.writes[0], None
        if isinstance(node.primitive, Product):
            shape = result.shape
        elif isinstance(node.primitive, Reduce) and largest_size(result.shape) > 1:
            shape = node.reads[0].shape
        elif isinstance(node.primitive, Pointwise):
            feeding = [read.source for read in node.reads if read.source in anchored]
            fusable = (s for s in feeding if all(isinstance(r.primitive, Pointwise) for r, _ in readers[s]))
            shape = next((anchored[source] for source in fusable), None)
            if shape is not None and largest_size(result.shape) > largest_size(shape):
                shape = None
        if shape is not None:
            anchored[result.source] = shape
    return set(anchored)


def _as_read(node: Node, reads: Sequence[_Read]) -> list[Node] | None:
    """A copy of the node for each view that is taken of its result. The readers then read those."""
    result = node.writes[0]
    # An index that nothing reads must still be checked.
    if not isinstance(node.primitive, Pointwise) or isinstance(node.primitive, CheckIndex):
        return None
    views = dict.fromkeys(reader.reads[position]._replace(dtype=result.dtype) for reader, position in reads)
    if not 0 < len(views) <= _MOST_VIEWS or result in views or not result.is_whole():
        return None
    if not all(is_elementwise_read(*read) for read in reads):
        return None
    if sum(largest_size(view.shape) for view in views) > largest_size(result.shape):
        return None

    copies = {}
    for view in views:
        operands = [_through(view, operand) for operand in node.reads]
        if None in operands:
            return None
        copies[view] = Node(node.primitive, [x for x in operands if x is not None], [fresh(result.dtype, view.shape)])
    for reader, position in reads:
        old = reader.reads[position]
        new = copies[old._replace(dtype=result.dtype)].writes[0]._replace(dtype=old.dtype)
        reader.reads = [*reader.reads[:position], new, *reader.reads[position + 1 :]]
    return list(copies.values())


def _through(view: Access, operand: Access) -> Access | None:
    """The operand's elements that give those of a view of the result. None unless strides are known to do that."""
    operand = merged(operand, mergeable_runs(operand.shape, [operand.strides]))
    sizes, extents, steps = map(static_shape, (operand.shape, view.shape, view.strides))
    if sizes is None or extents is None or steps is None or not isinstance(view.offset, int):
        return None

    def position(flat: int) -> list[int]:
        """In the operand's axes, with the sign of `flat`."""
        sign = -1 if flat < 0 else 1
        return [sign * (abs(flat) // math.prod(sizes[axis + 1 :]) % size) for axis, size in enumerate(sizes)]

    def distance(along_axes: Sequence[int]) -> Extent:
        return sum(count * stride for count, stride in zip(along_axes, operand.strides))

    first, moves = position(view.offset), [position(step) for step in steps]
    for axis, size in enumerate(sizes):
        reaches = [(extent - 1) * move[axis] for extent, move in zip(extents, moves)]
        lowest, highest = (first[axis] + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        if lowest < 0 or highest >= size:
            return None  # it would carry into the next axis
    return operand._replace(offset=operand.offset + distance(first)).laid_out(extents, map(distance, moves))
