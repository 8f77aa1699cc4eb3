"""A float32 tensor that is held in a block format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from einloom._errors import CheckpointError
from einloom._storage.allocation import paged_copy
from einloom._storage.block_panels import BlockPanels, first_unrepresented
from einloom._storage.block_table import BlockFormat
from einloom._storage.dtypes import FLOAT32, Array
from einloom._storage.encoding import Encoding
from einloom._storage.layouts import slice_along
from einloom._storage.storage import HostBytes, Storage

Quantiser: TypeAlias = Callable[[Array, BlockFormat], Array]


class InBlocks(Storage):
    """A storage with an encoding, on any device."""

    __slots__ = ()
    encoding: Encoding

    @property
    def format(self) -> BlockFormat:
        return self.encoding.format

    def fetched(self) -> QuantisedStorage:
        """The same blocks on the host."""
        raise NotImplementedError

    def rows(self) -> Array:
        """As a file has them."""
        return self.fetched().rows()

    def reshaped(self, shape: tuple[int, ...], encoding: Encoding) -> Storage:
        raise NotImplementedError

    def permuted(self, order: Sequence[int], encoding: Encoding) -> Storage:
        raise NotImplementedError


class QuantisedStorage(InBlocks):
    """Starts from a file's rows, `[outputs, blocks, bytes]`, or with `quantise` from floats, `[outputs, depth]`.

    Those are quantised when they are first needed, so that a rank which only takes a part never holds the rest.
    `origin` names a file's tensor, whose scales are then checked when it is packed and so is being read anyway.
    """

    __slots__ = ("_origin", "_quantise")

    def __init__(
        self,
        source: Array,
        shape: tuple[int, ...],
        encoding: Encoding,
        pager: Callable[[], None] | None = None,
        quantise: Quantiser | None = None,
        origin: str | None = None,
    ) -> None:
        super().__init__(source if quantise else HostBytes(source, BlockPanels(encoding, shape)), pager=pager)
        self.shape, self.encoding, self._quantise, self._origin = shape, encoding, quantise, origin

    def fetched(self) -> QuantisedStorage:
        return self

    def host_bytes(self) -> HostBytes:
        held = self._held
        if not isinstance(held, HostBytes):
            assert self._quantise is not None
            held = HostBytes(self._quantise(held, self.format), BlockPanels(self.encoding, self.shape))
            self.repack(held)
        return held

    def repack(self, packed: HostBytes) -> None:
        assert isinstance(packed.layout, BlockPanels)
        self._check(packed.array, packed.layout.width)
        super().repack(packed)

    def _check(self, panels: Array, width: int) -> None:
        if self._origin and first_unrepresented(panels, self.format, width) is not None:
            raise CheckpointError(f"{self._origin} is damaged: it has scales that are not finite; fetch the file again")

    def checked_rows(self) -> Array:
        """For an accelerator, which never has them packed here."""
        rows = self.rows()
        self._check(rows, width=1)
        return rows

    def rows(self) -> Array:
        held = self.host_bytes()
        assert isinstance(held.layout, BlockPanels)
        return held.layout.rows(held.array)

    def peek(self) -> Array:
        self.host_bytes()
        return super().peek()

    def reshaped(self, shape: tuple[int, ...], encoding: Encoding) -> Storage:
        return QuantisedStorage(self.rows(), shape, encoding, self.pager)

    def permuted(self, order: Sequence[int], encoding: Encoding) -> Storage:
        outputs = self.encoding.output_axes(len(order))
        moved = [outputs.index(axis) for axis in order if axis in outputs]
        rows = self.rows()
        grid = self._by_output_axes(rows).transpose(*moved, -2, -1)
        shape = tuple(self.shape[axis] for axis in order)
        return QuantisedStorage(np.ascontiguousarray(grid).reshape(rows.shape), shape, encoding, self.pager)

    def part(self, axis: int, span: range) -> Storage:
        """In the same format, unless that would cut through blocks."""
        shape = (*self.shape[:axis], len(span), *self.shape[axis + 1 :])
        if not span:
            return Storage(np.empty(shape, FLOAT32))
        if (encoding := self.encoding.narrowed(self.shape, axis, span)) is None:
            return Storage(self.peek().take(span, axis), exclusive=True)
        if not isinstance(held := self._held, HostBytes):
            return QuantisedStorage(self._window(held, axis, span), shape, encoding, self.pager, self._quantise)
        rows = self._window(self.rows(), axis, span)
        if rows.flags.c_contiguous and held.layout == BlockPanels(self.encoding, self.shape):
            return QuantisedStorage(rows, shape, encoding, self.pager, origin=self._origin)
        return QuantisedStorage(paged_copy(rows), shape, encoding, origin=self._origin)

    def _by_output_axes(self, rows: Array) -> Array:
        outputs = self.encoding.output_axes(len(self.shape))
        return rows.reshape(*[self.shape[axis] for axis in outputs], *rows.shape[1:])

    def _window(self, rows: Array, axis: int, span: range) -> Array:
        """Of rows of blocks, or of floats."""
        if axis in self.encoding.axes:
            start, stop = (edge * rows.shape[1] // self.shape[axis] for edge in (span.start, span.stop))
            return rows[:, start:stop]
        position = self.encoding.output_axes(len(self.shape)).index(axis)
        return slice_along(self._by_output_axes(rows), position, span).reshape(-1, *rows.shape[1:])
