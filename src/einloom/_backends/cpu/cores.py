"""This machine, and the settings that describe how to use it."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from functools import cache
from pathlib import Path

from einloom._errors import ArgumentError
from einloom._launcher import ranks_on_this_host

_MOST_THREADS = 1024


@cache
def _quota() -> float:
    """How many cores' worth of time the cgroup allows."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    with contextlib.suppress(OSError, ValueError):
        quota, period = [Path(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us").read_text() for name in ("quota", "period")]
        if int(quota) > 0:
            return int(quota) / int(period)
    return _MOST_THREADS


def _cores(process: int) -> set[int]:
    with contextlib.suppress(AttributeError, OSError):
        return os.sched_getaffinity(process)
    return set(range(os.cpu_count() or 1))


def thread_count() -> int:
    setting = os.environ.get("EINLOOM_THREADS", "").strip()
    if not setting:
        own, ranks = _cores(0), ranks_on_this_host()
        # The launcher has all the cores of the job, whether or not it has bound each rank to some.
        shared = own | _cores(os.getppid()) if ranks > 1 else own
        return max(1, min(len(own), min(len(shared), math.ceil(_quota())) // ranks))
    if not setting.isdecimal() or not 1 <= int(setting) <= _MOST_THREADS:
        raise ArgumentError(f"EINLOOM_THREADS={setting} must be a whole number from 1 to {_MOST_THREADS}, or unset")
    return int(setting)


def cache_folder() -> Path:
    if setting := os.environ.get("EINLOOM_CACHE"):
        return Path(os.path.expanduser(setting))
    platform: str = sys.platform
    default = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(platform, "~/.cache")
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default)) / "einloom"


def describe() -> dict[str, str]:
    """What `einloom info` prints."""
    from einloom._backends.cpu.runtime.native import llvm_version
    from einloom._backends.cpu.target import host_target

    target = host_target()
    return {
        "CPU": f"{target.cpu} ({target.architecture})",
        "features": " ".join(target.present) or "none beyond the architecture's own",
        "vectors": f"{target.registers} registers of {8 * target.vector_bytes} bits",
        "threads": str(thread_count()),
        "LLVM": llvm_version(),
        "cache folder": str(cache_folder()),
    }
