"""The kinds of memory in a cache. Each is a pool of its own, whose units are numbered from 0."""

from __future__ import annotations

from einloom._integers import ceil_div
from einloom._ops.paged import PAGE
from einloom._records import record


@record
class FullPages:
    """Of the layers that see every token. Even with no such layer a cache tracks them, to know what it has seen."""

    axis = "page"


@record
class WindowPages:
    """Of the layers that see the last `window` tokens."""

    window: int

    @property
    def axis(self) -> str:
        return f"page_of_{self.window}"

    @property
    def behind(self) -> int:
        """How many earlier pages the first token of a page sees."""
        return ceil_div(self.window - 1, PAGE)


@record
class RecurrentSlots:
    """Of one model's recurrent layers. A draft model has its own, since it is seldom at the same token."""

    context_length: int
    of_draft_model: bool = False

    axis = "slot"


FULL_PAGES = FullPages()

PageKind = FullPages | WindowPages
CacheKind = FullPages | WindowPages | RecurrentSlots


def pages_with(window: int | None) -> PageKind:
    return FULL_PAGES if window is None else WindowPages(window)
