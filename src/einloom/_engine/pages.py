"""Who holds which page or slot of the cache. Pure bookkeeping: each is only a number here."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

_MOST_PASSED = 64  # pages


def page_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and by the key of the page before it, and so by all that it depends on."""
    return hashlib.sha256(before + array("q", tokens).tobytes()).digest()


class PagePool:
    """A full page that nobody holds stays for whoever brings its key, until it is the least recently used.

    Pages are numbered in the order of their first use. Once `kept` have been used, idle ones go before another is.
    """

    def __init__(self, total: int, kept: int) -> None:
        self._total, self._kept = total, kept
        self.used = 0
        self._holders: dict[int, int] = {}
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self._total - len(self._holders)

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def take(self) -> int:
        """An empty page. One must be available."""
        if self._empty:
            page = self._empty.pop()
        elif (evicted := self._next_to_evict()) is not None:
            page = evicted
            self._unpublish(page)
        else:
            page, self.used = self.used, self.used + 1
        self._holders[page] = 1
        return page

    def page_of(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """The pages of as many of the first keys as are here."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: Sequence[int]) -> int:
        return sum(page in self._idle for page in pages)

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, page: int, key: bytes) -> int:
        """Offer a full page to others. Gives the one to hold from now on, since its twin may be here already."""
        twin = self._page_of.setdefault(key, page)
        if twin == page:
            self._key_of[page] = key
        else:
            self.hold(twin)
            self.release([page])
        return twin

    def release(self, pages: Sequence[int]) -> None:
        """Of one sequence. Its last pages are evicted first, since they are useless without the earlier ones."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._empty.append(page)

    def _next_to_evict(self) -> int | None:
        """Or None, to use a page that has never been used."""
        return next(iter(self._idle), None) if self.used >= self._kept else None

    def _unpublish(self, page: int) -> None:
        self._idle.pop(page, None)
        del self._page_of[self._key_of.pop(page)]


class WindowPool(PagePool):
    """Of the pages that windows have only passed over, it keeps the last few, and they are the first to go.

    So a long text neither touches more memory than a short one, nor evicts the windows at which others ended.
    """

    def __init__(self, total: int, kept: int) -> None:
        super().__init__(total, kept)
        self._prized: set[int] = set()  # those that have been in a window where someone is likely to go on
        self._passed: OrderedDict[int, None] = OrderedDict()  # the other idle ones

    def take(self) -> int:
        page = super().take()
        self._prized.discard(page)
        return page

    def hold(self, page: int) -> None:
        self._passed.pop(page, None)
        super().hold(page)

    def release(self, pages: Sequence[int]) -> None:
        self._prized.update(pages)
        super().release(pages)

    def pass_over(self, page: int) -> None:
        super().release([page])
        if page in self._idle and page not in self._prized:
            self._passed[page] = None

    def _next_to_evict(self) -> int | None:
        if self._passed and (len(self._passed) > _MOST_PASSED or self.used >= self._kept):
            return self._passed.popitem(last=False)[0]
        return super()._next_to_evict()


class SlotPool(PagePool):
    """Its pages are slots, and a published one is a snapshot, under the key of the page that it ends."""

    def is_snapshot(self, slot: int) -> bool:
        return slot in self._key_of

    def withdraw(self, slot: int) -> bool:
        """Make a snapshot its holder's to overwrite, unless it has another holder."""
        if is_alone := self._holders[slot] == 1:
            self._unpublish(slot)
        return is_alone

    def refresh(self, key: bytes) -> None:
        if (slot := self._page_of.get(key)) is not None and slot in self._idle:
            self._idle.move_to_end(slot)

    def forget(self, key: bytes) -> None:
        if (slot := self._page_of.get(key)) is not None and slot in self._idle:
            self._unpublish(slot)
            self._empty.append(slot)
