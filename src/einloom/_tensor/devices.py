"""Moving tensors between devices, exchanging them with other libraries, and how much memory they hold."""

from __future__ import annotations

import gc
from dataclasses import dataclass
from typing import Any

import numpy as np

from einloom._backends import dlpack
from einloom._backends.registry import find_device
from einloom._backends.residency import Resident, moved
from einloom._ir.graph import Value
from einloom._ir.types import TensorType
from einloom._storage.storage import Storage


def placed(value: Value, device: object) -> Value:
    """On the named device; None leaves it where it is. A traced value is wherever its program runs."""
    target = find_device(device)
    if device is None or value.scope is not None:
        return value
    storage = moved(value.stored(), value.dtype, target)
    return value if storage is value.storage else Value(value.type, None, storage)


def device_name(value: Value) -> str:
    device = value.storage and value.storage.device
    return device.name if device else "cpu"


def dlpack_device(value: Value) -> tuple[int, int]:
    return value.storage.device.dlpack_device if isinstance(value.storage, Resident) else (dlpack.HOST, 0)


def export(storage: Storage, **options: Any) -> Any:
    """Consumers that predate DLPack 1.0 cannot be told that memory is read-only, so they get a copy."""
    if isinstance(storage, Resident) and (capsule := storage.device.export(storage, **options)) is not None:
        return capsule
    if storage.device is not None and options.get("copy") is False:
        raise BufferError(f"a tensor on {storage.device.name} reaches the host only as a copy")
    array = storage.view().view()
    array.flags.writeable = False
    return dlpack.export(array if options.get("max_version") else array.copy(), **options)


def from_gpu(data: Any) -> Value | None:
    """A copy, on the same GPU, of another library's array that lies on one."""
    kind, number = dlpack.device_of(data) or (dlpack.HOST, 0)
    if kind not in (dlpack.CUDA, dlpack.METAL):
        return None
    device = find_device(f"cuda:{number}" if kind == dlpack.CUDA else "mlx")
    assert device is not None
    resident = device.take_in(data)
    return Value(TensorType(resident.dtype, resident.shape), None, resident)


@dataclass(frozen=True)
class MemoryStats:
    buffers: int
    bytes: int


def memory_stats(device: str = "cpu") -> MemoryStats:
    """The buffers that live tensors hold on a device, each counted once."""
    sizes = _host_buffers() if (found := find_device(device)) is None else found.live.copy()
    return MemoryStats(len(sizes), sum(sizes.values()))


def _host_buffers() -> dict[int, int]:
    # Counted when asked, so that making and dropping tensors pays nothing for it.
    sizes: dict[int, int] = {}
    for storage in gc.get_objects():
        if issubclass(type(storage), Storage) and storage.backing().size:
            low, high = np.lib.array_utils.byte_bounds(storage.backing())
            sizes[low] = max(sizes.get(low, 0), high - low)
    return sizes
