"""Which pages each running sequence holds, for the layers that see every token and for those with a window.

`Keeper` in cache.py says what the methods do.
"""

from __future__ import annotations

from collections.abc import Sequence

from einloom._engine.pages import PagePool, WindowPool
from einloom._engine.sequences import Scheduled
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE


class PageTables:
    """A running sequence has a page for each of its tokens, but perhaps not yet for the last."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool

    def table(self, sequence: Scheduled) -> list[int]:
        return sequence.pages

    def first_held(self, published: int) -> int:
        """The first column of a table that still names a page of its own."""
        return 0

    def resumable(self, keys: Sequence[bytes], pages: int) -> int:
        return len(self.pool.find(keys[:pages]))

    def has_room(self, sequence: Scheduled, pages: int) -> bool:
        found = self._found(sequence, pages)
        return self.pool.available - self.pool.count_idle(found) >= self._least_columns(sequence, pages) - pages

    def start(self, sequence: Scheduled) -> None:
        found = self._found(sequence, sequence.published)
        for page in found:
            self.pool.hold(page)
        self.table(sequence)[:] = [0] * self.first_held(sequence.published) + found

    def provide(self, sequence: Scheduled) -> bool:
        stop = self._least_columns(sequence, sequence.published) * PAGE
        return self.room(sequence, stop) == stop

    def room(self, sequence: Scheduled, stop: int) -> int:
        table = self.table(sequence)
        while len(table) * PAGE < stop:
            if not self.pool.available:
                return len(table) * PAGE
            table.append(self.pool.take())
        return stop

    def advance(self, sequence: Scheduled, full: int) -> None:
        for column in range(sequence.published, full):
            table = self.table(sequence)
            table[column] = self.pool.publish(table[column], sequence.keys_of(full)[column])

    def release(self, sequence: Scheduled) -> None:
        table = self.table(sequence)
        self.pool.release(table[self.first_held(sequence.published) :])
        table.clear()

    def usage(self) -> float:
        return self.pool.held / (self.pool.held + self.pool.available)

    def _found(self, sequence: Scheduled, pages: int) -> list[int]:
        return self.pool.find(sequence.keys[self.first_held(pages) : pages])

    def _least_columns(self, sequence: Scheduled, published: int) -> int:
        return ceil_div(len(sequence.tokens), PAGE)


class WindowTables(PageTables):
    """A running sequence has its first unpublished page and the window before that, or as many from its start.

    A draft model and a replay may both go back to the start of that page, and so may a later prompt.
    """

    pool: WindowPool

    def __init__(self, pool: WindowPool, behind: int) -> None:
        super().__init__(pool)
        self._behind = behind
        self._tables: dict[Scheduled, list[int]] = {}

    def table(self, sequence: Scheduled) -> list[int]:
        return self._tables[sequence]

    def first_held(self, published: int) -> int:
        return max(published - self._behind, 0)

    def resumable(self, keys: Sequence[bytes], pages: int) -> int:
        column = pages
        while column > self.first_held(pages):
            column -= 1
            if self.pool.page_of(keys[column]) is None:
                pages = column
        return pages

    def start(self, sequence: Scheduled) -> None:
        self._tables[sequence] = []
        super().start(sequence)

    def advance(self, sequence: Scheduled, full: int) -> None:
        super().advance(sequence, full)
        for column in range(self.first_held(sequence.published), self.first_held(full)):
            page = self._tables[sequence][column]
            if any(fork - self._behind <= column < fork for fork in sequence.forks):
                self.pool.release([page])
            else:
                self.pool.pass_over(page)

    def release(self, sequence: Scheduled) -> None:
        super().release(sequence)
        del self._tables[sequence]

    def _least_columns(self, sequence: Scheduled, published: int) -> int:
        return min(super()._least_columns(sequence, published), self.first_held(published) + self._behind + 1)
