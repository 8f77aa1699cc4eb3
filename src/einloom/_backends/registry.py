"""Finding a device: by its name, or by a tensor that lies on it. An accelerator is opened when first asked for."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from einloom import _launcher
from einloom._backends.cpu.device import CPU
from einloom._backends.device import Device
from einloom._errors import DeviceError
from einloom._forking import RenewedLock
from einloom._storage.storage import Storage

if TYPE_CHECKING:
    from einloom._backends.accelerator import Accelerator

opened: dict[str, Accelerator] = {}
_lock = RenewedLock()
_UNTRIED = "not yet run on hardware"
_SYSTEMS_WITHOUT = {("cuda", "darwin"): "macOS", ("mlx", "win32"): "Windows"}  # where the extra installs nothing


def find_device(name: object) -> Device:
    if name is None or (isinstance(name, str) and name == CPU.name):
        return CPU
    return find_accelerator(name)


def find_accelerator(name: object) -> Accelerator:
    if not (isinstance(name, str) and re.fullmatch(r"mlx|cuda(:(0|[1-9][0-9]{0,3}))?", name)):
        raise DeviceError(f'there is no device {name!r}; use "cpu", "cuda", "cuda:N" or "mlx"')
    with _lock:
        name = f"cuda:{_own_gpu()}" if name == "cuda" else name
        if name not in opened:
            opened[name] = _open(name)
        return opened[name]


def device_of(storage: Storage | None) -> Device:
    """A value without storage, such as a traced one, counts as the CPU's."""
    # An accelerator is its own memory.
    return CPU if storage is None or storage.on_host else cast(Device, storage.memory)


def first_device(arguments: Iterable[object]) -> Device:
    """Where the leftmost storage is that lies on an accelerator, and else the CPU."""
    if opened:  # most programs never open one, and need not look
        for argument in arguments:
            if isinstance(argument, Storage) and not argument.on_host:
                return device_of(argument)
    return CPU


def describe_devices() -> dict[str, str]:
    """What `einloom info` prints."""
    facts = CPU.describe()
    for label, name in (("cuda", "cuda:0"), ("mlx", "mlx")):
        try:
            facts[label] = f"{find_device(name).describe()[label]} ({_UNTRIED})"
        except DeviceError as error:
            facts[label] = f"absent ({_UNTRIED}): {error}"
    return facts


def _open(name: str) -> Accelerator:
    with _needing_extra(name):
        if name == "mlx":
            from einloom._backends.mlx.device import MlxDevice

            return MlxDevice()
        from einloom._backends.cuda.device import CudaDevice

        return CudaDevice(int(name.removeprefix("cuda:")))


def _own_gpu() -> int:
    """Under `mpiexec`, each rank of a host takes a GPU of its own."""
    if not (rank := _launcher.rank_on_this_host()):
        return 0
    with _needing_extra("cuda"):
        from einloom._backends.cuda.device import gpu_for_rank
    return gpu_for_rank(rank)


@contextmanager
def _needing_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        extra = name.partition(":")[0]
        if system := _SYSTEMS_WITHOUT.get((extra, sys.platform)):
            raise DeviceError(f'the device "{name}" is not supported on {system} ({error})') from error
        raise DeviceError(
            f'the device "{name}" needs einloom\'s {extra} extra: pip install "einloom[{extra}]" ({error})'
        ) from error
