"""From a device's name to the device, which is opened when it is first asked for."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterable
from typing import cast

from einloom import _launcher
from einloom._backends.residency import Device
from einloom._errors import DeviceError
from einloom._storage.storage import Storage

opened: dict[str, Device] = {}
_lock = threading.Lock()
_UNTRIED = "not yet run on hardware"


def find_device(name: object) -> Device | None:
    """None stands for the host."""
    if name is None or (isinstance(name, str) and name == "cpu"):
        return None
    if not (isinstance(name, str) and re.fullmatch(r"mlx|cuda(:(0|[1-9][0-9]{0,3}))?", name)):
        raise DeviceError(f'there is no device {name!r}; use "cpu", "cuda", "cuda:N" or "mlx"')
    with _lock:
        name = f"cuda:{_own_gpu()}" if name == "cuda" else name
        if name not in opened:
            opened[name] = _open(name)
        return opened[name]


def first_device(storages: Iterable[object]) -> Device | None:
    """Of the leftmost that is resident."""
    found = next((own.device for own in storages if isinstance(own, Storage) and own.device is not None), None)
    return cast(Device | None, found)


def describe_devices() -> dict[str, str]:
    def cuda() -> str:
        from einloom._backends.cuda.runtime.driver import gpu_names

        return ", ".join(f"cuda:{number} is {name}" for number, name in enumerate(gpu_names()))

    def mlx() -> str:
        from einloom._backends.mlx.device import describe_mlx

        return describe_mlx()

    def state(name: str, probe: Callable[[], str]) -> str:
        try:
            find_device(name)
            return f"{probe()} ({_UNTRIED})"
        except DeviceError as error:
            return f"absent ({_UNTRIED}): {error}"

    return {"cuda": state("cuda:0", cuda), "mlx": state("mlx", mlx)}


def _open(name: str) -> Device:
    try:
        if name == "mlx":
            from einloom._backends.mlx.device import MlxDevice

            return MlxDevice()
        from einloom._backends.cuda.device import CudaDevice

        return CudaDevice(int(name.removeprefix("cuda:")))
    except ImportError as error:
        raise _not_installed(name, error) from error


def _own_gpu() -> int:
    """Under `mpiexec`, each rank of a host takes a GPU of its own."""
    if not (rank := _launcher.rank_on_this_host()):
        return 0
    try:
        from einloom._backends.cuda.runtime.driver import gpu_names
    except ImportError as error:
        raise _not_installed("cuda", error) from error
    # A launcher that hands out GPUs itself shows each rank only its own.
    return 0 if "CUDA_VISIBLE_DEVICES" in os.environ and len(gpu_names()) == 1 else rank


def _not_installed(name: str, error: ImportError) -> DeviceError:
    extra = name.partition(":")[0]
    return DeviceError(f'the device "{name}" needs einloom\'s {extra} extra: pip install "einloom[{extra}]" ({error})')
