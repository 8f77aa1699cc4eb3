"""The worker threads. They are Python threads that stay in native code while there is work, and sleep in Python."""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache

from einloom._backends.cpu.kernels.scheduler import Board, scheduler_text
from einloom._backends.cpu.runtime.loader import load_library
from einloom._backends.cpu.target import host_target
from einloom._counters import counters
from einloom._storage.allocation import address_of, allocate
from einloom._storage.dtypes import INT64

_TwoWords = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class Pool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        target = host_target()
        self._library = load_library("scheduler", target, lambda: scheduler_text(target), ["run", "serve"])
        self._run, self._serve = map(_TwoWords, self._library.addresses)
        self._board = allocate((Board.WORDS,), INT64)
        self._board_address = address_of(self._board)
        # Workers may still be spinning on these while the interpreter shuts down, so they are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._library, self._board)))
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._board[:] = 0
        self._in_use = threading.Lock()
        self._wakeup = threading.Condition()
        self._started = False
        self._sleepers = 0

    def run(self, job: int, parallel: bool) -> None:
        """Run a job to its end, without the GIL. While another thread has the workers, it runs alone."""
        counters.native_calls += 1
        if not parallel or self._in_use.locked():
            self._run(job, None)
            return
        with self._in_use:
            if not self._started:
                self._start()
            if self._sleepers:
                with self._wakeup:
                    self._wakeup.notify_all()
            self._run(job, self._board_address)

    def _start(self) -> None:
        self._started = True
        for number in range(1, self.threads):
            try:
                threading.Thread(target=self._work, args=(number,), name=f"einloom-{number}", daemon=True).start()
            except RuntimeError:  # no more threads to be had; the work gets done without them
                return

    def _work(self, number: int) -> None:
        while True:
            self._serve(self._board_address, number)
            with self._wakeup:
                self._sleepers += 1
                if not self._in_use.locked():
                    self._wakeup.wait()
                else:
                    # The caller may have missed us, or be inside one long task. Look again soon.
                    self._wakeup.wait(0.0005)
                self._sleepers -= 1


@cache
def pool_of(threads: int) -> Pool:
    """Programs with the same number of threads share them."""
    return Pool(threads)
