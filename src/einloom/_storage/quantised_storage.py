"""A float32 matrix that is held in a block format."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from einloom._storage import block_formats
from einloom._storage.allocation import paged_copy
from einloom._storage.block_formats import BLOCK
from einloom._storage.dtypes import FLOAT32, Array
from einloom._storage.layouts import Panels, slice_along
from einloom._storage.storage import HostBytes, Storage


class QuantisedStorage(Storage):
    """Starts from GGML's rows, or from a matrix of floats.

    A matrix is quantised when it is first needed, so that a rank which only takes a part never holds the rest.
    """

    __slots__ = ("_rows",)

    def __init__(self, source: Array, rows: Panels, pager: Callable[[], None] | None = None) -> None:
        super().__init__(source if source.ndim == 2 else HostBytes(source, rows), pager=pager)
        self._rows = rows
        self.shape = (rows.outputs, rows.depth) if rows.outputs_first else (rows.depth, rows.outputs)

    def host_bytes(self) -> HostBytes:
        held, rows = self._held, self._rows
        if not isinstance(held, HostBytes):
            assert rows.format is not None
            held = HostBytes(block_formats.quantise(held if rows.outputs_first else held.T, rows.format), rows)
            self.repack(held)
        return held

    def peek(self) -> Array:
        self.host_bytes()
        return super().peek()

    def part(self, axis: int, span: range) -> Storage:
        """In the same format, unless that would cut through blocks."""
        held, along_outputs = self._held, (axis == 0) == self._rows.outputs_first
        if not span:
            return Storage(np.empty([0 if a == axis else extent for a, extent in enumerate(self.shape)], FLOAT32))
        if not (along_outputs or span.start % BLOCK == span.stop % BLOCK == 0):
            return Storage(self.peek().take(span, axis), exclusive=True)
        rows = self._rows._replace(outputs=len(span)) if along_outputs else self._rows._replace(depth=len(span))
        if not isinstance(held, HostBytes):
            return QuantisedStorage(slice_along(held, axis, span), rows, self.pager)
        assert held.layout is not None
        whole = block_formats.rows_of(held.array, held.layout.width, held.layout.outputs)
        own = whole[span.start : span.stop] if along_outputs else whole[:, span.start // BLOCK : span.stop // BLOCK]
        return QuantisedStorage(own, rows, self.pager) if along_outputs else QuantisedStorage(paged_copy(own), rows)
