"""Device names, and how much memory tensors hold on each."""

from __future__ import annotations

import gc
from dataclasses import dataclass

import numpy as np

from einloom._errors import DeviceError
from einloom._ir.storage import Storage


def check_device(device: object) -> None:
    if device is not None and device != "cpu":
        raise DeviceError(f'the device {device!r} is not available: this version of einloom runs on "cpu" only')


@dataclass(frozen=True)
class MemoryStats:
    buffers: int
    bytes: int


def memory_stats(device: str = "cpu") -> MemoryStats:
    """The buffers that live tensors hold on a device, each counted once."""
    check_device(device)
    # Counted when asked, so that making and dropping tensors pays nothing for it.
    sizes: dict[int, int] = {}
    for storage in gc.get_objects():
        if issubclass(type(storage), Storage) and storage.backing().size:
            low, high = np.lib.array_utils.byte_bounds(storage.backing())
            sizes[low] = max(sizes.get(low, 0), high - low)
    return MemoryStats(len(sizes), sum(sizes.values()))
