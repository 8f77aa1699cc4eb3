"""Noticing a rank that has died or frozen. A collective would wait for it for ever, and a step may rightly be long."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_SECONDS_BETWEEN_BEATS = 1
_SILENT_SECONDS = 10
_POLL_SECONDS = 0.05


@contextmanager
def heartbeat(communicator: Any, on_silence: Callable[[str], None]) -> Iterator[None]:
    """Each rank answers from a thread of its own, until all of them have left."""
    has_left, has_failed = threading.Event(), threading.Event()

    def beat() -> None:
        leavers = np.zeros(1, np.int64)
        while leavers[0] < communicator.size:
            own = np.array([has_left.wait(_SECONDS_BETWEEN_BEATS)], np.int64)
            request = communicator.Iallreduce(own, leavers)
            # Polls are counted, not seconds, since a whole machine may have been asleep.
            for _ in range(round(_SILENT_SECONDS / _POLL_SECONDS)):
                if has_failed.is_set():
                    return
                if request.Test():
                    break
                time.sleep(_POLL_SECONDS)
            else:
                on_silence(f"a rank has not answered for {_SILENT_SECONDS} s")
                return

    thread = threading.Thread(target=beat, name="einloom-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    except BaseException:
        has_failed.set()  # the job is about to be ended, so no rank waits for another
        raise
    finally:
        has_left.set()
        thread.join()
