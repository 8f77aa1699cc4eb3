"""Host allocation that fails with a named error instead of exhausting the machine."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np

from einloom._errors import AllocationError
from einloom._integers import round_up
from einloom._storage.dtypes import BYTE, Array, DType

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
_WORTH_MAPPING = 128 << 10


@cache
def _capacity() -> int:
    """Bytes of memory and swap. Overcommit would grant more, and the process would be killed on touching it."""
    try:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return 1 << 47
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with contextlib.suppress(OSError, ValueError, IndexError):
        total += 1024 * int(Path("/proc/meminfo").read_text().split("SwapTotal:")[1].split()[0])
    return total


def has_unlimited_addresses() -> bool:
    """Whether memory that is reserved and never touched is free, as it is not on Windows or under `ulimit -v`."""
    if sys.platform == "win32":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY


def too_large(what: object, size: int) -> AllocationError:
    return AllocationError(
        f"cannot allocate {size / 2**30:,.1f} GiB for {what}: this machine has {_capacity() / 2**30:,.1f} GiB in all; "
        "use smaller extents or work in pieces"
    )


def require_room(what: object, size: int) -> None:
    if size > _capacity():
        raise too_large(what, size)


def address_of(array: Array) -> int:
    """NumPy's ABI puts it first in the object. `array.ctypes.data` would take a tenth of a small call's time."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def allocate(shape: tuple[int, ...], dtype: DType) -> Array:
    """An uninitialised array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size <= 16 * ALIGNMENT:
        return np.empty(shape, dtype)
    try:
        if size > _capacity():
            raise MemoryError
        raw = np.empty(size + ALIGNMENT, BYTE)
    except MemoryError:
        raise too_large(f"{dtype}{list(shape)}", size) from None
    return np.ndarray(shape, dtype, raw, -address_of(raw) % ALIGNMENT)


def allocate_pages(shape: tuple[int, ...], dtype: DType) -> Array:
    """Like `allocate`, for a copy that may soon be replaced: the heap would not give its memory back."""
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_MAPPING or not hasattr(mmap, "MAP_PRIVATE"):
        return allocate(shape, dtype)
    return np.ndarray(shape, dtype, _map(size, f"{dtype}{list(shape)}"))


def paged_copy(array: Array) -> Array:
    copy = allocate_pages(array.shape, array.dtype)
    copy[...] = array
    return copy


def _map(size: int, what: str) -> mmap.mmap:
    require_room(what, size)
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise too_large(what, size) from None


def allocate_region(size: int, what: str) -> Array:
    """Long-lived bytes, on huge pages where the system has them, and returned to the system when dropped."""
    if size < HUGE_PAGE or not hasattr(mmap, "MAP_PRIVATE"):
        return allocate((size,), BYTE)
    mapping = _map(size + HUGE_PAGE, what)
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(mapping, BYTE)
    start = -address_of(raw) % HUGE_PAGE
    return raw[start : start + size]
