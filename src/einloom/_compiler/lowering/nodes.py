"""Nodes: the work of a program as reads and writes of buffers, before it is grouped into kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from einloom._compiler.lowering.access import Access, Buffer, fresh, whole
from einloom._compiler.lowering.kernels import ALIGNED_RECORD_WORDS, record_words
from einloom._ir.extents import Extent, Shape, lower_bound, product, upper_bound
from einloom._ir.primitive import Primitive
from einloom._ops.block_rounding import RUN
from einloom._ops.elementwise import Pointwise
from einloom._ops.mpi import MpiCall
from einloom._records import record
from einloom._storage.block_table import BlockFormat
from einloom._storage.dtypes import FLOAT32, INT32, INT64


class Copy(Pointwise):
    name = "copy"


class SortRows(Primitive):
    """Reads each row's group, and writes the parts of a `SortedRows`."""

    name = "sort_rows"


class SortedRows(NamedTuple):
    """See `kernels.RowOrder`."""

    numbers: Access
    starts: Access
    used: Access


class Grouping(NamedTuple):
    """A product's one batch axis counts groups. Each has its own rows of `[*rows, k]`, or its stretch of the depth."""

    order: SortedRows
    along_depth: bool


@record
class Product(Primitive):
    """Reads `[*batch, m, k]` and `[*batch, k, n]`. `runs` lists the result's axes in each of `[*batch, m, n]`."""

    name = "product"
    runs: tuple[tuple[int, ...], ...]
    grouping: Grouping | None = None  # whose order it then reads too

    @property
    def groups_rows(self) -> bool:
        return self.grouping is not None and not self.grouping.along_depth


@record
class IntegerProduct(Product):
    """Of what `RoundRows` wrote and a quantised weight."""


@record
class RoundRows(Primitive):
    name = "round_rows"
    format: BlockFormat


@record
class DequantiseRows(Primitive):
    """Reads where each row starts. If it also reads indices, each moves its row by `stride` and is below `extent`."""

    name = "dequantise"
    extent: Extent = 0
    stride: Extent = 0


@dataclass(eq=False)
class Region:
    """Straight-line nodes. In a loop's body, each of `outputs` replaces one of `inputs` for the next iteration."""

    inputs: list[Buffer]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)


class Gate(NamedTuple):
    """Lets an iteration start only if a boolean in memory has the `wanted` value."""

    flag: Buffer
    wanted: bool
    vote: MpiCall | None  # the all-reduce by which ranks agree on it


@dataclass(eq=False)
class Repeat(Primitive):
    """Runs its body `count` times, or until its gate is shut. A branch is a gated body that runs at most once."""

    name = "repeat"
    count: Extent | None
    body: Region
    gate: Gate | None = None


@record
class InTurn(Primitive):
    """An effect that first reads a token from the one before it, and writes a token for the next."""

    name = "in_turn"
    effect: Primitive

    def reference(self, token: Any, *arrays: Any) -> list[Any]:
        self.effect.reference(*arrays)
        return [token]


@dataclass(eq=False)
class Node:
    """A node that changes part of a buffer which another has filled lists that buffer among its `reads` too."""

    primitive: Primitive
    reads: Sequence[Access]
    writes: Sequence[Access]


class RegionWriter:
    """Appends nodes to a region."""

    def __init__(self, region: Region, aligns_records: bool = False) -> None:
        """With `aligns_records`, rounded rows have one form for all formats, which suits a GPU's wide loads."""
        self._region, self._aligns_records = region, aligns_records
        self._written: set[Buffer] = set()
        self._floats: dict[tuple[Buffer, range], Buffer] = {}  # some outputs of a quantised buffer
        self._rounded: dict[tuple[Access, BlockFormat | None], Access] = {}
        self._sorted: dict[tuple[Access, Extent], SortedRows] = {}

    def add(self, primitive: Primitive, reads: Sequence[Access], *writes: Access) -> Access:
        """Gives the first of `writes`. What it reads of a quantised buffer, an earlier node dequantises."""
        return self.add_as_it_is(primitive, list(map(self.dequantised, reads)), *writes)

    def add_as_it_is(self, primitive: Primitive, reads: Sequence[Access], *writes: Access) -> Access:
        if not all(0 in write.shape for write in writes):
            self._region.nodes.append(Node(primitive, reads, writes))
        self._written.update(write.buffer for write in writes)
        return writes[0]

    def add_output(self, access: Access) -> None:
        """Each output needs a buffer of its own that this region fills."""
        access = self.dequantised(access)
        if not access.is_whole() or access.buffer not in self._written:
            access = self.copy(access)
        self._written.discard(access.buffer)
        self._region.outputs.append(access.buffer)

    def copy(self, access: Access) -> Access:
        return self.add(Copy(), [access], fresh(access.dtype, access.shape))

    def contiguous(self, access: Access) -> Access:
        return access if access.is_whole() else self.copy(access)

    def reshaped(self, access: Access, shape: Shape) -> Access:
        """Through a copy, if strides cannot express it."""
        return access.reshape(shape) or whole(self.copy(access).buffer, shape)

    def dequantised(self, access: Access) -> Access:
        if (blocks := access.blocks) is None:
            return access
        depth, outputs = blocks.depth, _outputs_reached(access, blocks.depth)
        if (access.buffer, outputs) not in self._floats:
            starts = Access(access.buffer, FLOAT32, outputs.start * depth, (), ()).laid_out([len(outputs)], [depth])
            floats = self.add_as_it_is(DequantiseRows(), [starts], fresh(FLOAT32, (len(outputs), depth)))
            self._floats[access.buffer, outputs] = floats.buffer
        return access._replace(
            source=self._floats[access.buffer, outputs], offset=access.offset - outputs.start * depth
        )

    def rounded(self, rows: Access, format_: BlockFormat) -> Access:
        """It has the shape of `rows`, but its strides count the words of their records. Products share it."""
        key = rows, None if self._aligns_records else format_
        if key not in self._rounded:
            words = ALIGNED_RECORD_WORDS if self._aligns_records else record_words(format_)
            records = fresh(INT32, (*rows.shape[:-1], rows.shape[-1] // RUN * words))
            self._rounded[key] = self.add(RoundRows(format_), [rows], records)._replace(shape=rows.shape)
        return self._rounded[key]

    def sorted_rows(self, groups: Access, count: Extent) -> SortedRows:
        """Products with the same groups share it."""
        if (groups, count) not in self._sorted:
            rows = product(groups.shape)
            order = SortedRows(*[fresh(INT64, (size,)) for size in (rows, count + 1, count + 1)])
            self.add(SortRows(), [self.reshaped(self.stored(groups), (rows,))], *order)
            self._sorted[groups, count] = order
        return self._sorted[groups, count]

    def stored(self, access: Access, *, narrower: bool = False) -> Access:
        """`access` as memory, for kernels that read through a pointer. Repeated elements are stored once.

        With `narrower` the kernel widens what it reads, so the memory may be of a narrower dtype.
        """
        if isinstance(access.source, Buffer) and (narrower or access.source.dtype == access.dtype):
            return access
        varying = [axis for axis, stride in enumerate(access.strides) if stride != 0]
        return self.copy(access.select(varying)).broadcast(access.shape, varying)


def _outputs_reached(access: Access, depth: int) -> range:
    spans = [(extent - 1) * stride for extent, stride in zip(access.shape, access.strides)]
    first = lower_bound(access.offset) + sum(min(lower_bound(span), 0) for span in spans)
    last = upper_bound(access.offset) + sum(max(upper_bound(span), 0) for span in spans)
    return range(max(first, 0) // depth, min(last, upper_bound(access.buffer.size) - 1) // depth + 1)
