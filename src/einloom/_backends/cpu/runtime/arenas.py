"""The memory for a run's intermediate results. It holds nothing between runs, so a smaller program may borrow it.

A model that is trained, scored and sampled in turn then needs only the largest of its arenas.
"""

from __future__ import annotations

import weakref

from einloom._forking import RenewedLock
from einloom._storage.allocation import address_of, aligned, allocate_region

WORTH_LENDING = 16 << 20  # bytes

_on_offer: weakref.WeakSet[Arena] = weakref.WeakSet()
_offering = RenewedLock()


class Arena:
    """Its pages cost nothing until a run touches them. If it `is_offered`, every run in it holds its `lock`."""

    def __init__(self, size: int, may_be_lent: bool = False) -> None:
        self._memory = allocate_region(size, "the intermediate results of a compiled function")
        self.size, self.start = size, aligned(address_of(self._memory))
        self.is_offered, self.is_touched = may_be_lent and size >= WORTH_LENDING, False
        self.lock = RenewedLock()
        if self.is_offered:
            with _offering:
                _on_offer.add(self)

    def borrow_larger(self) -> Arena | None:
        """The largest other one that has been used, if it is larger and idle. The caller releases its lock."""
        with _offering:
            largest = max((arena for arena in _on_offer if arena.is_touched), key=lambda x: x.size, default=self)
        return largest if largest.size > self.size and largest.lock.try_acquire() else None
