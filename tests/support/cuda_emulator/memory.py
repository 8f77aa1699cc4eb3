"""One emulated GPU's memory. No address is used twice, so a use after free is always seen."""

import mmap

import numpy as np

from tests.support.cuda_emulator.kernels import require

_GRANULE = 256
_RESERVED = 16 << 30
_NO_RESERVE = 0x4000


def _region(size):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)


class Heap:
    def __init__(self):
        self._region = _region(_RESERVED)
        self._bytes = np.frombuffer(self._region, np.uint8)
        self._valid = np.frombuffer(_region(_RESERVED // _GRANULE * 2), np.uint16)
        self._start, self._used = self._bytes.ctypes.data, 0
        self.layout = self._start, self._start + _RESERVED, self._valid.ctypes.data
        self.live = {}  # sizes by address, as the host has asked, which may be ahead of the stream
        self.capacity = 4 << 30

    def reserve(self, size):
        address = self._start + self._used + _GRANULE  # a gap, to catch an overrun
        self._used += _GRANULE * (1 + -(-size // _GRANULE))
        self.live[address] = size
        return address

    def open(self, address, size):
        """Fresh memory reads as NaN in every float type."""
        offset = address - self._start
        self._bytes[offset : offset + size] = 0xFF
        self._valid[offset // _GRANULE : (offset + size) // _GRANULE] = _GRANULE
        self._valid[(offset + size) // _GRANULE] = size % _GRANULE

    def close(self, address, size):
        offset = address - self._start
        self._valid[offset // _GRANULE : (offset + size) // _GRANULE + 1] = 0
        first, last = -(-offset // mmap.PAGESIZE), (offset + size) // mmap.PAGESIZE
        if last > first:
            self._region.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (last - first) * mmap.PAGESIZE)

    def view(self, address, size):
        offset = address - self._start
        require(0 <= offset <= _RESERVED - size and size > 0, f"{size} bytes at {address:#x} are not on this GPU")
        *whole, last = self._valid[offset // _GRANULE : (offset + size - 1) // _GRANULE + 1].tolist()
        inside = set(whole) <= {_GRANULE} and (offset + size - 1) % _GRANULE < last
        require(inside, f"{size} bytes at {address:#x} are out of bounds, or freed")
        return self._bytes[offset : offset + size]
