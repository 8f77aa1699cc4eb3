"""Holding off Python's cycle collector while many objects are made that will stay. It would walk them again and again,
which takes a sixth of the time to a model's first token."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    global _is_paused
    if not gc.isenabled():  # by the user, or by an outer pause
        yield
        return
    modules = len(sys.modules)
    try:
        _is_paused = True
        gc.disable()
        yield
        # What imports make lives for good, so everything moves to the oldest generation without being walked.
        if len(sys.modules) > modules and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)  # the thread that paused it may not be there
