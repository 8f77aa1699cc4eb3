"""What a bug report says of the machine, and what it must not say."""

from __future__ import annotations

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from einloom._backends.cpu.device import CPU
from einloom._backends.device import Device

_PACKAGES = {
    "cpu": ("numpy", "ml_dtypes", "llvmlite"),
    "cuda": ("cuda-bindings", "nvmath-python"),
    "mlx": ("mlx",),
}
# By name, since other variables hold keys and paths.
_SETTINGS = ("EINLOOM_CPU", "EINLOOM_THREADS", "EINLOOM_TF32", "MLX_ENABLE_TF32")


def versions(device: Device) -> dict[str, str]:
    """The CPU's count for every device, since it runs what an accelerator cannot."""
    found = {"einloom": _installed("einloom"), "Python": platform.python_version(), "OS": platform.platform()}
    for each in dict.fromkeys((CPU, device)):
        found |= {package: _installed(package) for package in _PACKAGES[each.name.partition(":")[0]]}
        found |= each.versions()
    return found


def hardware(device: Device) -> dict[str, str]:
    return device.particulars() | CPU.particulars()


def settings() -> dict[str, str]:
    return {name: os.environ[name] for name in _SETTINGS if name in os.environ}


def anonymous(text: str) -> str:
    """An error's message may quote paths, and a folder may have the user's name. Only the last part of each is kept."""
    home = str(Path(os.path.expanduser("~")))
    if len(Path(home).parts) > 1:
        text = text.replace(home, "~")  # first, as it may have spaces
    return re.sub(r"(?<![\w.)\]])(?:~|[A-Za-z]:)?(?:[/\\]+[^/\\\s'\"]+)+(?=[/\\])", "...", text)


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
