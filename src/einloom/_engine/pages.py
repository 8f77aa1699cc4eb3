"""Who holds which page of the cache. Pure bookkeeping: a page is only a number here."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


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
        elif self._idle and self.used >= self._kept:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        else:
            page, self.used = self.used, self.used + 1
        self._holders[page] = 1
        return page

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
