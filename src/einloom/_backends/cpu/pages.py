"""Memory for packed weights. This is the one place that touches pages before they are needed.

In a virtual machine the first touch of fresh memory can take as long as all the rest of starting a model. So an idle
core starts on it while the program is being compiled, and during packing all threads keep ahead of the copies.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from einloom._integers import ceil_div, round_up
from einloom._storage.allocation import HUGE_PAGE, aligned, allocate_region
from einloom._storage.dtypes import Array
from einloom._storage.storage import Source, Storage

_SMALL_PAGE = 4096
_FEWEST_BYTES = 32 << 20  # that are worth a head start
_MOST_IN_HEAD_START = 192 << 20  # the weights may turn out not to be packed
_HEAD_START_STEP = 4 * HUGE_PAGE  # between looks at whether to stop
_AHEAD_PER_THREAD = 8 * HUGE_PAGE  # little, since the originals are released only as they are copied


class PackingMemory:
    """One region, so that it can have huge pages, handed out in order."""

    def __init__(self, size: int) -> None:
        self._region = allocate_region(size, "packed weights")
        self._taken = 0
        self.touched = 0  # never behind `_taken`, so touching erases nothing

    def take(self, size: int, threads: int) -> Array:
        """The next bytes, with their pages in place."""
        start, stop = self._taken, self._taken + size
        if stop > self.touched:
            self.touch(stop + threads * _AHEAD_PER_THREAD, threads)
        self._taken = aligned(stop)
        return self._region[start:stop]

    def touch(self, stop: int, threads: int = 1) -> None:
        """Threads that fault on one huge page wait for each other, so each gets pages of its own."""
        fresh = self._region[self.touched : round_up(stop, HUGE_PAGE)]
        share = max(round_up(ceil_div(len(fresh), threads), HUGE_PAGE), HUGE_PAGE)
        helpers = []
        for start in range(share, len(fresh), share):
            helper = threading.Thread(target=_touch, args=(fresh[start : start + share],))
            with suppress(RuntimeError):  # no more threads to be had; the copy will fault these pages in
                helper.start()
                helpers.append(helper)
        _touch(fresh[:share])
        for helper in helpers:
            helper.join()
        self.touched += len(fresh)

    def shrink_to(self, size: int) -> bool:
        """False if it is too small, or if much that it has touched would go to waste."""
        if size > len(self._region) or self.touched > size + _HEAD_START_STEP:
            return False
        self._region = self._region[:size]
        return True


def _touch(memory: Array) -> None:
    memory[::_SMALL_PAGE] = 0  # NumPy releases the GIL


class _HeadStart:
    def __init__(self, size: int) -> None:
        self._memory = PackingMemory(size + size // 16)  # with room for padding
        self._wanted = min(size, _MOST_IN_HEAD_START)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while self._memory.touched < self._wanted:
            self._memory.touch(self._memory.touched + _HEAD_START_STEP)

    def stop(self) -> PackingMemory:
        self._wanted = 0
        self._thread.join()
        return self._memory


_head_starts: ContextVar[list[_HeadStart]] = ContextVar("head_starts")  # at most one, until it is claimed


@contextmanager
def expecting_to_pack(arguments: Sequence[Source]) -> Iterator[None]:
    """Start on memory for those arguments that are still mapped from a file."""
    size = sum(x.backing().nbytes for x in arguments if isinstance(x, Storage) and x.pager and x.on_host)
    unclaimed: list[_HeadStart] = []
    token = _head_starts.set(unclaimed)
    try:
        if size >= _FEWEST_BYTES:
            with suppress(MemoryError, RuntimeError):
                unclaimed.append(_HeadStart(size))
        yield
    finally:
        _head_starts.reset(token)
        for head_start in unclaimed:
            head_start.stop()


def memory_for_packing(size: int) -> PackingMemory:
    """That of the head start, if there is one and it fits."""
    if unclaimed := _head_starts.get([]):
        memory = unclaimed.pop().stop()
        if memory.shrink_to(size):
            return memory
        del memory  # so that the two are never held together
    return PackingMemory(size)
