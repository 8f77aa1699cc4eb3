"""Which thread may call MLX.

MLX gives each thread streams and a cache of compiled functions. A thread that ends with them, as a daemon does when
Python exits, can abort the process, and only the thread itself can clear them. So the main thread calls MLX itself,
and all others hand their work to one deputy, whose end is ours to arrange. They then share its compiled functions too.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import mlx.core as mx

from einloom._errors import DeviceError
from einloom._forking import RenewedLock

T = TypeVar("T")

_process = os.getpid()
_calling = RenewedLock()


def call_mlx(work: Callable[[], T], computes: bool = True) -> T:
    """The result of `work`, which must evaluate any array that it returns. Unless it `computes`, it only reads one."""
    if os.getpid() != _process:
        if computes:  # it would wait for ever for a thread that the child lacks
            raise DeviceError("MLX does not survive a fork; start worker processes with the spawn method")
        return _call_here(work)
    if threading.current_thread() is threading.main_thread():
        try:
            return _call_here(work)
        finally:
            if _deputy.is_dismissed:  # for a later exit handler
                _clear_main_thread()
    return _deputy.call(work)


def _call_here(work: Callable[[], T]) -> T:
    try:
        with _calling:
            return work()
    except (RuntimeError, ValueError, OverflowError, MemoryError) as error:
        raise DeviceError(f"MLX failed: {error}") from error


class _Deputy:
    """Not an executor, which refuses work as soon as the main thread has ended, while others may still run."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="einloom-mlx", daemon=True)
        self._admitting = threading.RLock()
        self.is_dismissed = False

    def call(self, work: Callable[[], T]) -> T:
        if threading.current_thread() is self._thread:  # in a finaliser
            return _call_here(work)
        future: Future[T] = Future()
        with self._admitting:
            if self.is_dismissed:
                raise SystemExit  # Python is about to end this thread anyway, and this prints nothing
            if self._thread.ident is None:
                self._thread.start()
            self._tasks.put((work, future))
        try:
            return future.result()
        finally:
            del future  # or an error and this frame would keep each other, and the operands, alive

    def dismiss(self) -> None:
        with self._admitting:
            self.is_dismissed = True
            self._tasks.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def _serve(self) -> None:
        while task := self._tasks.get():
            _carry_out(*task)
            del task  # its operands must not wait for the next one to be freed
        mx.clear_streams()


def _carry_out(work: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(_call_here(work))
    except BaseException as error:
        future.set_exception(error)
        del future


def _clear_main_thread() -> None:
    """MLX does so by itself only if the main thread imported it. A fresh stream leaves it usable."""
    mx.clear_streams()
    mx.set_default_stream(mx.new_stream(mx.default_device()))


@atexit.register
def _leave() -> None:
    if os.getpid() == _process:
        _deputy.dismiss()
        _clear_main_thread()


_deputy = _Deputy()
