"""Forking while other threads work. The child has none of them, so what they were in the middle of never ends there.

A fork waits for work that cannot be abandoned: an import, or a call into LLVM or BLAS. Any other lock is renewed in
the child. That may guard only what is published whole, such as an entry of a dict.
"""

from __future__ import annotations

import _imp
import logging  # noqa: F401 (imports take its lock, so its fork handler must run after ours: registered first, it does)
import os
import sys
import threading
import time
from contextlib import ExitStack
from functools import cached_property
from types import FrameType
from weakref import WeakSet

_FIRST_PATIENCE_SECONDS = 0.05
_PAUSE_SECONDS = 0.005
_LONGEST_IMPORT_SECONDS = 30  # one that takes longer may be waiting for the thread that forks

_awaited: WeakSet[threading.RLock] = WeakSet()
_renewed: WeakSet[RenewedLock] = WeakSet()
_registering = threading.RLock()


class _PerThread(threading.local):
    delay: threading.RLock | None = None
    held_over_fork: ExitStack | None = None


_per_thread = _PerThread()


class RenewedLock:
    """A reentrant lock that is free in a forked child, unless the thread that forked holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _renewed.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def try_acquire(self) -> bool:
        return self._lock.acquire(blocking=False)

    def release(self) -> None:
        self._lock.release()

    def renew(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def await_before_fork(lock: threading.RLock) -> None:
    """No fork happens while another thread holds `lock`."""
    with _registering:
        _awaited.add(lock)


def delaying_fork() -> threading.RLock:
    """For a `with` block that no fork may interrupt. Each thread has its own lock, so they can run it side by side."""
    if _per_thread.delay is None:
        lock = threading.RLock()
        await_before_fork(lock)
        _per_thread.delay = lock
    return _per_thread.delay


def _is_ours(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] == __package__


def _imports_for_us(frame: FrameType | None) -> bool:
    """Whether this stack is in one of our modules' top-level code, or in an import that our code has led to."""
    importing = False
    while frame is not None:
        code = frame.f_code
        importing = importing or code.co_name == "<module>" or code.co_filename.startswith("<frozen importlib")
        if importing and _is_ours(frame.f_globals.get("__name__")):
            return True
        frame = frame.f_back
    return False


def _another_thread_imports() -> bool:
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]
    return any(map(_imports_for_us, stacks.values()))


def _hold(lock: threading.RLock, held: ExitStack, patience: float) -> bool:
    acquired = lock.acquire(timeout=patience)
    if acquired:
        held.callback(lock.release)
    return acquired


def _before_fork() -> None:
    """All locks or none: the holder of one may need another before it can let go."""
    deadline, patience = time.monotonic() + _LONGEST_IMPORT_SECONDS, _FIRST_PATIENCE_SECONDS
    while True:
        with ExitStack() as held:
            _imp.acquire_lock()  # which keeps imports from starting, but not from going on
            held.callback(_imp.release_lock)
            if time.monotonic() > deadline or not _another_thread_imports():
                if _hold(_registering, held, patience) and all(_hold(lock, held, patience) for lock in list(_awaited)):
                    _per_thread.held_over_fork = held.pop_all()
                    return
                patience *= 2
        time.sleep(_PAUSE_SECONDS)


def _after_fork() -> None:
    held, _per_thread.held_over_fork = _per_thread.held_over_fork, None
    if held is not None:  # Ctrl-C may have ended the wait
        held.close()


def _after_fork_in_child() -> None:
    _after_fork()
    for lock in _renewed:
        lock.renew()
    if sys.version_info < (3, 12):
        _renew_locks_of_cached_properties()


def _renew_locks_of_cached_properties() -> None:
    """In Python 3.11 each has one lock for all instances, which is held while a value is computed."""
    modules = [module for name, module in list(sys.modules.items()) if module and _is_ours(name)]
    classes = {found for module in modules for found in vars(module).values() if issubclass(type(found), type)}
    for owner in classes:
        for attribute in vars(owner).values():
            if type(attribute) is cached_property:
                vars(attribute)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
