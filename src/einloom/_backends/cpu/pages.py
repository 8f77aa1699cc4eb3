"""Memory for packed weights, faulted in on an idle core while their program is being compiled.

In a virtual machine the first touch of fresh memory can take as long as all the rest of starting a model.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from einloom._storage.allocation import HUGE_PAGE, allocate_region
from einloom._storage.dtypes import Array
from einloom._storage.storage import Source, Storage

_FEWEST_BYTES = 32 << 20
_MOST_TOUCHED = 192 << 20  # the weights may turn out not to be packed
_PURPOSE = "packed weights"


class _Reserve:
    def __init__(self, size: int) -> None:
        self.region, self.touched = allocate_region(size + size // 16, _PURPOSE), 0  # with room for padding
        self._wanted, self._thread = min(size, _MOST_TOUCHED), threading.Thread(target=self._touch, daemon=True)
        self._thread.start()

    def _touch(self) -> None:
        while self.touched < self._wanted:
            self.region[self.touched : self.touched + 4 * HUGE_PAGE : 4096] = 0  # NumPy releases the GIL
            self.touched += 4 * HUGE_PAGE

    def stop(self) -> None:
        self._wanted = 0
        self._thread.join()


_reserves: ContextVar[list[_Reserve]] = ContextVar("reserves")


@contextmanager
def expecting_to_pack(arguments: Sequence[Source]) -> Iterator[None]:
    """Those that are still mapped from a file."""
    size = sum(x.backing().nbytes for x in arguments if isinstance(x, Storage) and x.pager and x.on_host)
    reserves: list[_Reserve] = []
    token = _reserves.set(reserves)
    try:
        with suppress(MemoryError, RuntimeError):
            reserves += [_Reserve(size)] if size >= _FEWEST_BYTES else []
        yield
    finally:
        _reserves.reset(token)
        for reserve in reserves:
            reserve.stop()


def region_for_packing(size: int) -> Array:
    if reserves := _reserves.get([]):
        reserve = reserves.pop()
        reserve.stop()
        if reserve.touched <= size + 4 * HUGE_PAGE and size <= len(reserve.region):
            return reserve.region[:size]
        del reserve
    return allocate_region(size, _PURPOSE)
