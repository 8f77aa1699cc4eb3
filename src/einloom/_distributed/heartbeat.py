"""Noticing a rank that has died or frozen. A collective would wait for it for ever, and a step may rightly be long."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_SECONDS_BETWEEN_BEATS = 1
_POLL_SECONDS = 0.05
_PARTING_SECONDS = 0.5  # after a failure, for the other ranks to leave as well

_unanswered: list[Any] = []  # requests into whose buffers MPI may still write


@contextmanager
def heartbeat(communicator: Any, on_silence: Callable[[str], None], seconds: float) -> Iterator[None]:
    """Each rank answers from a thread of its own, until all of them have left. It takes over the communicator."""
    has_left, has_failed = threading.Event(), threading.Event()

    def beat() -> None:
        leavers = np.zeros(1, np.int64)
        while leavers[0] < communicator.size:
            own = np.array([has_left.wait(_SECONDS_BETWEEN_BEATS)], np.int64)
            request = communicator.Iallreduce(own, leavers)
            if not is_answered(request):
                _unanswered.append(request)
                if not has_failed.is_set():
                    on_silence(f"a rank has not answered for {seconds:g} s")
                return
        communicator.Free()

    def is_answered(request: Any) -> bool:
        # Polls are counted, not seconds, since a whole machine may have been asleep.
        for _ in range(round(seconds / _POLL_SECONDS)):
            if request.Test():
                return True
            if has_failed.wait(_POLL_SECONDS):
                break
        return False

    thread = threading.Thread(target=beat, name="einloom-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    except BaseException:
        has_left.set()
        thread.join(_PARTING_SECONDS)
        has_failed.set()  # the job is about to be ended, so no rank waits for another
        raise
    finally:
        has_left.set()
        thread.join()
