"""Waiting for MPI's requests."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import Any

_POLL_SECONDS = 0.001
_YIELDING_SECONDS = 0.01
_SHARE_OVERSLEPT = 0.002  # of the time that a rank has waited so far


def wait(request: Any, seconds: float = float("inf")) -> bool:
    return wait_until(request.Test, seconds)


def wait_until(is_done: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """MPI's own wait would keep a core busy while another rank waits for a person or a disk.

    A sleep is a small share of the wait so far, so the rank that a step of training waited for is hardly kept waiting.
    """
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        if waited > _YIELDING_SECONDS:
            time.sleep(min(waited * _SHARE_OVERSLEPT, _POLL_SECONDS))
        elif sys.platform != "win32":
            os.sched_yield()  # the awaited rank may need this very core
    return True
