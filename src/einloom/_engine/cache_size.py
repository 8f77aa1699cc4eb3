"""How many pages the cache has, and so how long a sequence may be."""

from __future__ import annotations

from typing import NamedTuple

from einloom._engine.scheduler import StepLimits
from einloom._engine.stepper import MOST_PAGES
from einloom._errors import ArgumentError
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE

# Not a share of the machine's memory, since ranks must make the same choices.
_LEAST_KEPT_BYTES, _MOST_KEPT_BYTES = 1 << 30, 4 << 30


class CacheSize(NamedTuple):
    pages: int
    kept: int  # beyond so many, pages are used only for requests that are running
    longest: int  # tokens in a prompt and its answer


def size_cache(cache_bytes: int | None, page_bytes: int, context: int) -> CacheSize:
    """By default a full context fits, but old prefixes alone never fill all of a huge one."""
    in_context = ceil_div(context, PAGE)
    if cache_bytes is None:
        usual = min(_LEAST_KEPT_BYTES // page_bytes, StepLimits.sequences * in_context)
        pages = min(max(usual, in_context), MOST_PAGES)
        return CacheSize(pages, min(_MOST_KEPT_BYTES // page_bytes, pages), min(context, pages * PAGE))
    if cache_bytes < page_bytes:
        raise ArgumentError(
            f"cache_size is in bytes, and {cache_bytes:,} hold nothing: this model needs {page_bytes:,} for each "
            f"{PAGE} tokens, and {in_context * page_bytes:,} for a full context"
        )
    pages = min(cache_bytes // page_bytes, MOST_PAGES)
    return CacheSize(pages, pages, min(context, pages * PAGE))
