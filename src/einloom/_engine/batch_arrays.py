"""Lays the chunks of a step end to end, in the arrays behind a `StepBatch`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einloom._engine.adapters import AdapterStack
from einloom._engine.buckets import FEWEST_COLUMNS, bucket_of
from einloom._engine.cache_size import MOST_SEQUENCES
from einloom._engine.page_tables import PageTables
from einloom._engine.sequences import Chunk
from einloom._engine.slot_routes import SlotRoutes
from einloom._engine.stepper import Stepper
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE
from einloom._ops.recurrence import FRESH, GOES_ON, UNSAVED


class BatchArrays:
    def __init__(self, stepper: Stepper, tables: Sequence[PageTables], routes: SlotRoutes | None) -> None:
        self._stepper, self._tables, self._routes = stepper, tables, routes
        self.extents: dict[str, int] = {}
        self.arrays: list[NDArray[np.int64]] = []  # with the stepper's `axes_of_batch`

    def write(self, chunks: Sequence[Chunk[Any]], stack: AdapterStack | None) -> bool:
        """Says whether they went into the arrays of the last step."""
        fields: list[list[int]] = [[], [], [], [], []]
        (ids, positions, owners, adapters, rows), reach = fields, 0
        for owner, (sequence, start, own, wanted) in enumerate(chunks):
            ids += own
            positions += range(start, start + len(own))
            owners += [owner] * len(own)
            adapters += [stack.place_of(sequence.scope) if stack else -1] * len(own)
            rows += range(len(ids) - wanted, len(ids))
            reach = max(reach, start + len(own))
        if not rows:
            rows.append(0)  # an extent cannot be zero
        sequences = self._pad(fields, len(chunks)) if self._stepper.pads_steps else len(chunks)

        extents = {"seq": len(ids), "row": len(rows)}
        if self._tables:
            extents["sequence"], extents["column"] = sequences, self._columns(reach)
        is_same_shape = extents == self.extents
        if not is_same_shape:
            shapes = [[extents[name] for name in axes] for axes in self._stepper.axes_of_batch]
            self.extents, self.arrays = extents, [np.zeros(shape, np.int64) for shape in shapes]

        for array, values in zip(self.arrays, fields):
            array[:] = values
        for array, tables in zip(self.arrays[len(fields) :], self._tables):
            _write_tables(array, tables, chunks, self._stepper.spare_pages)
        if self._routes:
            _write_routes(self.arrays[-2], self.arrays[-1], self._routes, chunks)
        return is_same_shape

    def _pad(self, fields: list[list[int]], sequences: int) -> int:
        """To a bucket, with tokens that each start a sequence on the spare page. Gives the tables' rows."""
        ids, positions, owners, adapters, rows = fields
        padding = bucket_of(len(ids)) - len(ids)
        for field, filler in ((ids, ids[-1]), (positions, 0), (owners, sequences), (adapters, -1)):
            field += [filler] * padding
        rows += rows[-1:] * (bucket_of(len(rows)) - len(rows))
        # A row for each token is enough for any step, and adds no shape, but a long prompt's would be slow to send.
        return min(len(ids), max(sequences, MOST_SEQUENCES) + 1)

    def _columns(self, tokens: int) -> int:
        """A power of two, so that the batch seldom changes its shape."""
        pages = max(ceil_div(tokens, PAGE), FEWEST_COLUMNS if self._stepper.pads_steps else 1)
        return min(1 << (pages - 1).bit_length(), self._stepper.most_columns)


def _write_tables(array: NDArray[np.int64], tables: PageTables, chunks: Sequence[Chunk[Any]], spare_pages: int) -> None:
    """The other columns keep whichever pages they named before."""
    for row, chunk in zip(array, chunks):
        first = tables.first_held(chunk.sequence.published)
        pages = tables.table(chunk.sequence)[first : len(row)]
        row[first : first + len(pages)] = pages
        if spare_pages:
            row[first : first + len(pages)] += spare_pages
    array[len(chunks) :, 0] = 0


def _write_routes(
    loads: NDArray[np.int64], saves: NDArray[np.int64], routes: SlotRoutes, chunks: Sequence[Chunk[Any]]
) -> None:
    loads[:], saves[:], first = GOES_ON, UNSAVED, 0
    for chunk in chunks:
        route = routes.route(chunk.sequence, chunk.start, chunk.stop)
        loads[first] = route.load
        for count, slot in route.saves.items():
            saves[first + count - chunk.start - 1] = slot
        first += len(chunk.ids)
    loads[first:] = FRESH
