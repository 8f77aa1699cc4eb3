"""Buffers, and strided ways of reading them. Moving elements around only ever changes an `Access`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from einloom._compiler.lowering.terms import BlockMatrix
from einloom._ir.extents import Extent, Shape, contiguous_strides, product
from einloom._ir.value import Value, scalar
from einloom._ops.indexing import index_axes
from einloom._ops.rules import other_axes
from einloom._storage.dtypes import INT64, DType


class Buffer:
    """`size` elements of memory, not yet placed anywhere. A constant's buffer knows its value."""

    __slots__ = ("blocks", "constant", "dtype", "size")

    def __init__(
        self, dtype: DType, size: Extent, constant: Value | None = None, blocks: BlockMatrix | None = None
    ) -> None:
        self.blocks = blocks
        self.dtype = dtype
        self.size = size
        self.constant = constant

    @property
    def nbytes(self) -> Extent:
        return self.size * self.dtype.itemsize


class Uniform(NamedTuple):
    """One number everywhere. Kept as bytes, which tell -0.0 from 0.0 and make NaN equal to itself."""

    dtype: DType
    bits: bytes


class Access(NamedTuple):
    """Element `index` is at `offset + index · strides` of the source, widened to `dtype`.

    With no source the element is that position itself, which makes iotas and extents free.
    """

    source: Buffer | Uniform | None
    dtype: DType
    offset: Extent
    shape: Shape
    strides: Shape

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.source, Buffer)
        return self.source

    @property
    def blocks(self) -> BlockMatrix | None:
        return self.source.blocks if isinstance(self.source, Buffer) else None

    def laid_out(self, shape: Iterable[Extent], strides: Iterable[Extent]) -> Access:
        extents = tuple(shape)
        # An axis of one element always has stride 0, so that equal accesses compare equal.
        canonical = tuple(0 if extent == 1 else stride for extent, stride in zip(extents, strides))
        return Access(self.source, self.dtype, self.offset, extents, canonical)

    def select(self, axes: Sequence[int]) -> Access:
        return self.laid_out([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def broadcast(self, shape: Shape, axes: Iterable[int]) -> Access:
        strides = dict(zip(axes, self.strides))
        return self.laid_out(shape, [strides.get(axis, 0) for axis in range(len(shape))])

    def window(self, axis: int, start: Extent, size: Extent, step: int = 1) -> Access:
        shape, strides = list(self.shape), list(self.strides)
        moved = self._replace(offset=self.offset + start * strides[axis])
        shape[axis], strides[axis] = size, strides[axis] * step
        return moved.laid_out(shape, strides)

    def reshape(self, shape: Shape) -> Access | None:
        """None if strides cannot express it."""
        strides: list[Extent] = []
        remaining = list(shape)
        for run in reversed(mergeable_runs(self.shape, [self.strides])):
            size = product(self.shape[axis] for axis in run)
            covered: Extent = 1
            while covered != size:
                if not remaining:
                    return None
                strides.append(self.strides[run[-1]] * covered)
                covered = covered * remaining.pop()
        return self.laid_out(shape, [*[0] * len(remaining), *reversed(strides)])

    def same_places(self, other: Access) -> bool:
        """Whether the two pick the same positions, each in its own source."""
        return self.offset == other.offset and self.shape == other.shape and self.strides == other.strides

    def is_whole(self) -> bool:
        """Whether this is all of a buffer, in its own order and dtype."""
        size, strides = _contiguous(self.shape)
        if self.offset != 0 or self.strides != strides or not isinstance(self.source, Buffer):
            return False
        return self.source.size == size and self.source.dtype == self.dtype


@lru_cache(maxsize=512)
def _contiguous(shape: Shape) -> tuple[Extent, Shape]:
    """The size and the strides. A model asks for the same few thousands of times."""
    return product(shape), Access(None, INT64, 0, (), ()).laid_out(shape, contiguous_strides(shape)).strides


def whole(buffer: Buffer, shape: Shape) -> Access:
    return Access(buffer, buffer.dtype, 0, shape, _contiguous(shape)[1])


def fresh(dtype: DType, shape: Shape) -> Access:
    return whole(Buffer(dtype, _contiguous(shape)[0]), shape)


def filled(number: object, dtype: DType, shape: Shape) -> Access:
    bits = scalar(number, dtype).stored().read().tobytes()
    return Access(Uniform(dtype, bits), dtype, 0, shape, (0,) * len(shape))


def at_index_0(table: Access, indices: Access, axis: int) -> Access:
    """For each of the indices, where its element of the table would be if the index were 0."""
    rank, table_rank = len(indices.shape), len(table.shape)
    shared = table.select(other_axes(table_rank, [axis]))
    return shared.broadcast(indices.shape, other_axes(rank, index_axes(axis, table_rank, rank)))


def mergeable_runs(shape: Shape, layouts: Iterable[Shape], axes: Iterable[int] | None = None) -> list[list[int]]:
    """Group `axes`, less those of one element, into runs that every layout can walk as a single axis."""
    distinct = set(layouts)
    runs: list[list[int]] = []
    for axis in range(len(shape)) if axes is None else axes:
        if shape[axis] == 1:
            continue
        if runs and all(strides[runs[-1][-1]] == strides[axis] * shape[axis] for strides in distinct):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def merged(access: Access, runs: Sequence[Sequence[int]]) -> Access:
    """One axis for each run; an empty run gives an axis of one element."""
    shape = [product(access.shape[axis] for axis in run) for run in runs]
    return access.laid_out(shape, [access.strides[run[-1]] if run else 0 for run in runs])
