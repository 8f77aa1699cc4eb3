"""How the cache's bytes are divided among its kinds of memory, and so how long a sequence may be.

Memory that has been touched is never given back, so the division is fixed. One sequence of the longest length comes
first. The rest goes to each kind as ordinary sequences would use it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

from einloom._engine.kinds import FULL_PAGES, CacheKind, PageKind, RecurrentSlots, WindowPages
from einloom._errors import ArgumentError
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE
from einloom._records import record

MOST_UNITS = 1 << 24  # of one kind
MOST_SEQUENCES = 64  # in a step

# Not a share of the machine's memory, since ranks must make the same choices.
_LEAST_KEPT_BYTES, _MOST_KEPT_BYTES = 1 << 30, 4 << 30
_ORDINARY_PAGES = 128  # in a sequence
_LEAST_CHUNK = 8  # pages of a prompt, beside a window
_TRACKED_PAGES = 1 << 16  # that are kept where they hold nothing
# A long context leaves windows and slots up to this fraction of the bytes, or only one sequence could run at a time.
_RESERVED_PARTS = 4


class PoolSize(NamedTuple):
    total: int
    kept: int  # beyond so many, units are used only for requests that are running


@record
class CacheSize:
    pools: Mapping[CacheKind, PoolSize]
    longest: int  # tokens in a prompt and its answer
    counted: PageKind = FULL_PAGES  # the pages that `pages` and the engine's activity count

    @property
    def pages(self) -> int:
        return self.pools[self.counted].total


def size_cache(cache_bytes: int | None, unit_bytes: Mapping[CacheKind, int], context: int) -> CacheSize:
    """By default a full context fits, but old prefixes alone never fill all of a huge one."""
    budget = _Budget(unit_bytes, min(ceil_div(context, PAGE), MOST_UNITS))
    total = cache_bytes or budget.default()
    if not (longest := budget.longest_in(total)):
        stretch = "each" if len(unit_bytes) == 1 else "the first"
        raise ArgumentError(
            f"cache_size is in bytes, and {total:,} hold nothing: this model needs {budget.needed_for(1):,} for "
            f"{stretch} {PAGE} tokens, and {budget.needed_for(budget.in_context):,} for a full context"
        )
    kept_bytes = cache_bytes or min(total, _MOST_KEPT_BYTES)
    tracked = min(MOST_SEQUENCES * longest, MOST_UNITS)
    pools: dict[CacheKind, PoolSize] = {FULL_PAGES: PoolSize(tracked, min(tracked, _TRACKED_PAGES))}
    for kind, own in budget.divided(total, longest).items():
        units = min(own // unit_bytes[kind], MOST_UNITS)
        pools[kind] = PoolSize(units, min(own * kept_bytes // total // unit_bytes[kind], units))
    return CacheSize(pools, min(context, longest * PAGE), _furthest_reaching(unit_bytes))


def _furthest_reaching(unit_bytes: Mapping[CacheKind, int]) -> PageKind:
    windows = [kind.window for kind in unit_bytes if isinstance(kind, WindowPages)]
    return WindowPages(max(windows)) if windows and not unit_bytes[FULL_PAGES] else FULL_PAGES


class _Budget:
    """Lengths are in pages here, and all else is in bytes."""

    def __init__(self, unit_bytes: Mapping[CacheKind, int], in_context: int) -> None:
        self._unit_bytes = {kind: size for kind, size in unit_bytes.items() if size}
        self.in_context = in_context
        self._ordinary = self._with_reuse(min(in_context, _ORDINARY_PAGES))

    def default(self) -> int:
        one = sum(self._with_reuse(self.in_context).values())
        return max(self.needed_for(self.in_context), one, min(_LEAST_KEPT_BYTES, MOST_SEQUENCES * one))

    def longest_in(self, total: int) -> int:
        return bisect_left(range(1, self.in_context + 1), True, key=lambda pages: not self._fits(pages, total))

    def needed_for(self, pages: int) -> int:
        ample = 2 * sum(self._least(pages, 0).values())
        return bisect_left(range(ample), True, key=lambda total: self._fits(pages, total))

    def divided(self, total: int, longest: int) -> dict[CacheKind, int]:
        least, ordinary = self._least(longest, total), sum(self._ordinary.values())
        lacking = {kind: max(ceil_div(total * own, ordinary) - least[kind], 0) for kind, own in self._ordinary.items()}
        left, all_lacking = total - sum(least.values()), max(sum(lacking.values()), 1)
        return {kind: least[kind] + left * lacking[kind] // all_lacking for kind in least}

    def _fits(self, pages: int, total: int) -> bool:
        return sum(self._least(pages, total).values()) <= total

    def _least(self, pages: int, total: int) -> dict[CacheKind, int]:
        """What one sequence of this length needs of each kind, or else the kind's reserve."""
        reserving = {kind: own for kind, own in self._ordinary.items() if kind != FULL_PAGES}
        whole = max(sum(self._ordinary.values()), _RESERVED_PARTS * sum(reserving.values()))
        return {
            kind: max(size * _units_alone(kind, pages), total * reserving.get(kind, 0) // whole)
            for kind, size in self._unit_bytes.items()
        }

    def _with_reuse(self, pages: int) -> dict[CacheKind, int]:
        return {kind: size * _units_with_reuse(kind, pages) for kind, size in self._unit_bytes.items()}


def _units_alone(kind: CacheKind, pages: int) -> int:
    if isinstance(kind, RecurrentSlots):
        return 1
    return min(pages, kind.behind + _LEAST_CHUNK) if isinstance(kind, WindowPages) else pages


def _units_with_reuse(kind: CacheKind, pages: int) -> int:
    """For a running sequence, with what it leaves at the ends of its prompt and of its answer."""
    if isinstance(kind, RecurrentSlots):
        return 3
    return min(pages, 2 * kind.behind + _LEAST_CHUNK) if isinstance(kind, WindowPages) else pages
