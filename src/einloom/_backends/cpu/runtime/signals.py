"""Handling signals from inside a native loop, which spares a short run the start of a thread."""

from __future__ import annotations

import ctypes
import os
from functools import cache

from einloom._backends.cpu.kernels.scheduler import Signals

_restore_error = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))


@cache
def _functions() -> list[int]:
    """In the order of `Signals`. A callback into Python would not do, since the signal is raised on entering it."""
    clock = ctypes.cdll.msvcrt._time64 if os.name == "nt" else ctypes.CDLL(None).time
    names = "PyGILState_Ensure", "PyErr_CheckSignals", "PyErr_Fetch", "PyGILState_Release"
    functions = clock, *[getattr(ctypes.pythonapi, name) for name in names]
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


class SignalHandling:
    def __init__(self) -> None:
        self._words = (ctypes.c_int64 * Signals.WORDS)(*_functions())
        self.address = ctypes.addressof(self._words)

    def take_failure(self) -> BaseException:
        """What a handler raised. Call it once for each time that one did."""
        try:
            _restore_error(*self._words[Signals.RAISED :])
        except BaseException as error:
            return error
        raise AssertionError("no handler has raised")
