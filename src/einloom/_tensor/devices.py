"""Moving values between devices, taking them from other libraries, and how much memory tensors hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from einloom._backends import dlpack
from einloom._backends.registry import find_accelerator, find_device
from einloom._ir.types import TensorType
from einloom._ir.value import Value


def placed(value: Value, device: object) -> Value:
    """On the named device; None leaves it where it is. A traced value is wherever its program runs."""
    target = find_device(device)
    if device is None or value.scope is not None:
        return value
    storage = target.place(value.stored(), value.dtype)
    return value if storage is value.storage else Value(value.type, None, storage)


def from_gpu(data: Any) -> Value | None:
    """A copy, on the same GPU, of another library's array that lies on one."""
    kind, number = dlpack.location_of(data) or (dlpack.HOST, 0)
    if kind not in (dlpack.CUDA, dlpack.METAL):
        return None
    resident = find_accelerator(f"cuda:{number}" if kind == dlpack.CUDA else "mlx").take_in(data)
    return Value(TensorType(resident.dtype, resident.shape), None, resident)


@dataclass(frozen=True)
class MemoryStats:
    buffers: int
    bytes: int


def memory_stats(device: str = "cpu") -> MemoryStats:
    """The buffers that live tensors hold on a device, each counted once."""
    sizes = find_device(device).buffer_sizes()
    return MemoryStats(len(sizes), sum(sizes))
