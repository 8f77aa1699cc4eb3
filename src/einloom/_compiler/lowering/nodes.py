"""Nodes: the work of a program as reads and writes of buffers, before it is grouped into kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from einloom._compiler.lowering.access import Access, Buffer, fresh, whole
from einloom._ir.extents import Extent, Shape
from einloom._ir.primitive import Primitive
from einloom._ops.attention import Attention
from einloom._ops.elementwise import Pointwise


class Copy(Pointwise):
    name = "copy"


@dataclass(frozen=True)
class Product(Primitive):
    """Reads `[*batch, m, k]` and `[*batch, k, n]`. `runs` lists the result's axes in each of `[*batch, m, n]`."""

    name = "product"
    runs: tuple[tuple[int, ...], ...]


class AttentionInParts(Attention):
    """Also writes partial results, which a `MergeParts` reads. See `kernels.MergeKernel`."""


class MergeParts(Primitive):
    name = "merge_parts"


@dataclass(eq=False)
class Region:
    """Straight-line nodes. In a loop's body, each of `outputs` replaces one of `inputs` for the next iteration."""

    inputs: list[Buffer]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)


@dataclass(eq=False)
class Repeat(Primitive):
    name = "repeat"
    count: Extent
    body: Region


@dataclass(eq=False)
class Node:
    """A node that changes part of a buffer which another has filled lists that buffer among its `reads` too."""

    primitive: Primitive
    reads: Sequence[Access]
    writes: Sequence[Access]


class RegionWriter:
    """Appends nodes to a region."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._written: set[Buffer] = set()

    def add(self, primitive: Primitive, reads: Sequence[Access], *writes: Access) -> Access:
        """Gives the first of `writes`."""
        if not all(0 in write.shape for write in writes):
            self._region.nodes.append(Node(primitive, reads, writes))
        self._written.update(write.buffer for write in writes)
        return writes[0]

    def add_output(self, access: Access) -> None:
        """Each output needs a buffer of its own that this region fills."""
        if not access.is_whole() or access.buffer not in self._written:
            access = self.copy(access)
        self._written.discard(access.buffer)
        self._region.outputs.append(access.buffer)

    def copy(self, access: Access) -> Access:
        return self.add(Copy(), [access], fresh(access.dtype, access.shape))

    def reshaped(self, access: Access, shape: Shape) -> Access:
        """Through a copy, if strides cannot express it."""
        return access.reshape(shape) or whole(self.copy(access).buffer, shape)

    def stored(self, access: Access, *, narrower: bool = False) -> Access:
        """`access` as memory, for kernels that read through a pointer. Repeated elements are stored once.

        With `narrower` the kernel widens what it reads, so the memory may be of a narrower dtype.
        """
        if isinstance(access.source, Buffer) and (narrower or access.source.dtype == access.dtype):
            return access
        varying = [axis for axis, stride in enumerate(access.strides) if stride != 0]
        return self.copy(access.select(varying)).broadcast(access.shape, varying)
