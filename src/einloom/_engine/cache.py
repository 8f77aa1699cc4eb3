"""The bookkeeping of every kind of layer state, as one. A sequence can do only what each kind allows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from einloom._engine.cache_size import CacheSize
from einloom._engine.kinds import FULL_PAGES, CacheKind, PageKind, RecurrentSlots, WindowPages
from einloom._engine.page_tables import PageTables, WindowTables
from einloom._engine.pages import PagePool, SlotPool, WindowPool
from einloom._engine.sequences import Scheduled
from einloom._engine.slot_routes import SlotRoutes
from einloom._ops.paged import PAGE


class Keeper(Protocol):
    """Knows what each running sequence holds of one kind."""

    def resumable(self, keys: Sequence[bytes], pages: int) -> int:
        """The most of the first pages, up to so many, after which a sequence with these keys could go on."""

    def has_room(self, sequence: Scheduled, pages: int) -> bool:
        """Whether it could start after so many pages, and be provided for."""

    def start(self, sequence: Scheduled) -> None:
        """Hold what it goes on from, after its `published` pages."""

    def provide(self, sequence: Scheduled) -> bool:
        """Give it what it needs to get further at all, if that is available."""

    def room(self, sequence: Scheduled, stop: int) -> int:
        """Give it what is available to run up to this position, and say how far that is."""

    def advance(self, sequence: Scheduled, full: int) -> None:
        """After a step that leaves so many pages full. Its `published` is still that of before."""

    def release(self, sequence: Scheduled) -> None: ...

    def usage(self) -> float:
        """From 0, to 1 when no further sequence has room."""


class StateCache:
    def __init__(self, size: CacheSize) -> None:
        self.size = size
        self.tables: dict[PageKind, PageTables] = {}
        self.routes: dict[RecurrentSlots, SlotRoutes] = {}
        for kind, units in size.pools.items():
            if isinstance(kind, RecurrentSlots):
                self.routes[kind] = SlotRoutes(SlotPool(*units), kind.context_length)
            elif isinstance(kind, WindowPages):
                self.tables[kind] = WindowTables(WindowPool(*units), kind.behind)
            else:
                self.tables[kind] = PageTables(PagePool(*units))
        self.pools: dict[CacheKind, PagePool] = {kind: tables.pool for kind, tables in self.tables.items()}
        self.pools.update((kind, routes.pool) for kind, routes in self.routes.items())
        self.full_pages, self.counted_pages = self.pools[FULL_PAGES], self.pools[size.counted]
        self._keepers: list[Keeper] = [*self.tables.values(), *self.routes.values()]
        self._own_routes = next((routes for kind, routes in self.routes.items() if not kind.of_draft_model), None)

    @property
    def replays(self) -> bool:
        """Whether the accepted drafts before a rejected one must run again."""
        return self._own_routes is not None

    def usage(self) -> float:
        """The share that running sequences hold of the kind that is nearest to running out."""
        return max([keeper.usage() for keeper in self._keepers])

    def resumable(self, keys: Sequence[bytes]) -> int:
        """The most of these pages after which every kind can go on."""
        pages = len(keys)
        while True:
            proposed = pages
            for keeper in self._keepers:
                pages = keeper.resumable(keys, pages)
            if pages == proposed or len(self._keepers) == 1:
                return pages

    def has_room(self, sequence: Scheduled, pages: int) -> bool:
        return all(keeper.has_room(sequence, pages) for keeper in self._keepers)

    def start(self, sequence: Scheduled, pages: int) -> None:
        """There must be room."""
        sequence.published, sequence.computed = pages, pages * PAGE
        sequence.read_by_draft_model = sequence.computed
        for keeper in self._keepers:
            keeper.start(sequence)
        self.provide(sequence)

    def provide(self, sequence: Scheduled) -> bool:
        return all(keeper.provide(sequence) for keeper in self._keepers)

    def room(self, sequence: Scheduled, stop: int) -> int:
        for keeper in self._keepers:
            stop = keeper.room(sequence, stop)
        return stop

    def advance(self, sequence: Scheduled, accepted: int) -> None:
        """After a step in which it has run so many of its tokens, and perhaps rejected drafts."""
        sequence.computed = self._own_routes.rewind(sequence, accepted) if self._own_routes else accepted
        sequence.replayed, full = accepted - sequence.computed, sequence.computed // PAGE
        for keeper in self._keepers:
            keeper.advance(sequence, full)
        sequence.published = full

    def release(self, sequence: Scheduled) -> None:
        for keeper in self._keepers:
            keeper.release(sequence)
        sequence.computed = sequence.replayed = sequence.published = 0
