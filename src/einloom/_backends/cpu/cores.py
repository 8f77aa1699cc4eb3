"""How many threads the CPU uses unless it is told otherwise."""

from __future__ import annotations

import contextlib
import math
import os
from functools import cache
from pathlib import Path

from einloom._errors import ArgumentError
from einloom._launcher import ranks_on_this_host

MOST_THREADS = 1024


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
    return MOST_THREADS


def _cores(process: int) -> set[int]:
    with contextlib.suppress(AttributeError, OSError):
        return os.sched_getaffinity(process)
    return set(range(os.cpu_count() or 1))


def default_threads() -> int:
    """EINLOOM_THREADS, or else this process's share of the cores."""
    setting = os.environ.get("EINLOOM_THREADS", "").strip()
    if not setting:
        own, ranks = _cores(0), ranks_on_this_host()
        # The launcher has all the cores of the job, whether or not it has bound each rank to some.
        shared = own | _cores(os.getppid()) if ranks > 1 else own
        return max(1, min(len(own), min(len(shared), math.ceil(_quota())) // ranks))
    if not setting.isdecimal() or not 1 <= int(setting) <= MOST_THREADS:
        raise ArgumentError(f"EINLOOM_THREADS={setting} must be a whole number from 1 to {MOST_THREADS}, or unset")
    return int(setting)
