"""One run of a step table: the memory that it needs, and how it starts, fails and is interrupted."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom._backends.cpu.kernels.calling import ERROR_WORDS
from einloom._backends.cpu.kernels.scheduler import INTERRUPTED, Job, TableEntry
from einloom._backends.cpu.runtime.arenas import WORTH_LENDING, Arena
from einloom._backends.cpu.runtime.host_calls import HOST_FAILURE
from einloom._backends.cpu.runtime.signals import SignalHandling
from einloom._backends.cpu.runtime.step_table import Sizing, StepTable
from einloom._forking import RenewedLock
from einloom._ops.elementwise import CheckIndex
from einloom._ops.transfers import COMPILED_CALL
from einloom._storage.allocation import ALIGNMENT, address_of
from einloom._storage.dtypes import INT64

_SECONDS_BETWEEN_LOOKS = 0.05  # on Windows, a signal does not end a wait


class Workspace:
    """The memory for one run at a time: a frame, an arena and each thread's scratch."""

    def __init__(self, table: StepTable) -> None:
        self._pool, self._checks, self._host_calls = table.pool, table.checks, table.host_calls
        self._first_slot, self._first_number = table.first_slot, table.first_number
        self._job = (ctypes.c_int64 * Job.WORDS)()
        self._job_address = ctypes.addressof(self._job)
        self._job[Job.TABLE], self._job[Job.STEPS] = address_of(table.entries), len(table.entries)
        self._job[Job.AWAITED] = int(table.entries[:, TableEntry.ALWAYS].any())
        self._job[Job.LED] = int(table.entries[:, TableEntry.LED].any())
        self._signals = SignalHandling() if table.may_never_end else None
        self._running = RenewedLock()
        # A run that may wait for Python, for another process or for ever must not keep others from their memory.
        self._shares_arenas = not (self._host_calls or self._job[Job.AWAITED] or table.may_never_end)
        self._arena = Arena(0)
        self.sizing: Sizing | None = None
        self._frame: Any = None

    def prepare(self, sizing: Sizing, addresses: list[int]) -> None:
        if sizing is not self.sizing:
            self._resize(sizing)
        self._frame[ERROR_WORDS : self._first_slot] = addresses

    def _resize(self, sizing: Sizing) -> None:
        self.sizing = None
        needed = sizing.arena_bytes + sizing.scratch_bytes * self._pool.threads + ALIGNMENT
        if needed > self._arena.size:
            self._arena = Arena(0)  # so that the old and the new are never held together
            self._arena = Arena(needed, self._shares_arenas)
        if self._frame is None:
            self._frame = (ctypes.c_int64 * (self._first_number + len(sizing.numbers)))()
        np.frombuffer(self._frame, INT64)[self._first_number :] = sizing.numbers
        self._job[Job.FRAME], self._job[Job.SCRATCH_BYTES] = ctypes.addressof(self._frame), sizing.scratch_bytes
        self._move_into(self._arena, sizing)
        self._host_calls.bind(ctypes.addressof(self._frame), sizing.binding)
        self.sizing, self._parallel = sizing, sizing.parallel
        # A signal that arrived in native code would be raised on entering a callback, where nothing can catch it.
        self._runs_aside = bool(self._host_calls) or (sizing.long and not self._job[Job.AWAITED])
        self._is_simple = not (self._runs_aside or self._signals or self._arena.is_offered)

    def _move_into(self, arena: Arena, sizing: Sizing) -> None:
        np.frombuffer(self._frame, INT64)[self._first_slot : self._first_number] = sizing.slot_offsets + arena.start
        self._job[Job.SCRATCH] = arena.start + sizing.arena_bytes

    def run(self, owner: object) -> None:
        """`owner` keeps alive all the memory that the frame points to."""
        if self._is_simple:  # most are, and a tiny one would feel the calls below
            self._frame[0] = 0
            self._pool.run(self._job_address, self._parallel)
            if self._frame[0]:
                raise self._failure()
        elif self._host_calls.has_transfers:
            with COMPILED_CALL:
                self._run(owner)
        else:
            self._run(owner)

    def _run(self, owner: object) -> None:
        if self._signals is not None:
            here = not self._runs_aside and threading.current_thread() is threading.main_thread()
            self._job[Job.SIGNALS] = self._signals.address if here else 0
        if self._runs_aside and threading.current_thread() is threading.main_thread():
            self._run_aside(owner)
        else:
            self._frame[0] = 0
            self._run_job()
        if self._frame[0]:
            raise self._failure()

    def _run_job(self) -> None:
        if not self._arena.is_offered:
            self._pool.run(self._job_address, self._parallel)
            return
        assert self.sizing is not None
        arena = self._locked_arena(self.sizing)
        try:
            self._move_into(arena, self.sizing)
            self._pool.run(self._job_address, self._parallel)
        finally:
            self._move_into(self._arena, self.sizing)
            arena.lock.release()

    def _locked_arena(self, sizing: Sizing) -> Arena:
        """It never waits for a borrower, which may be long, or which Ctrl-C may have made to keep the lock."""
        own = self._arena
        if sizing.arena_bytes >= WORTH_LENDING and (larger := own.borrow_larger()):
            if own.is_touched:
                self._arena = Arena(own.size, may_be_lent=True)  # which gives the pages back
            return larger
        if not own.lock.try_acquire():
            own = self._arena = Arena(own.size)
            own.lock.try_acquire()
        own.is_touched = True
        return own

    def _failure(self) -> BaseException:
        failure, index, low, high = self._frame[:ERROR_WORDS]
        if failure == INTERRUPTED and self._signals is not None:
            return self._signals.take_failure()
        if failure == HOST_FAILURE:
            return self._host_calls.take_failure(ctypes.addressof(self._frame))
        check: CheckIndex = self._checks[failure - 1]
        return check.error(index, low, high)

    def _run_aside(self, owner: object) -> None:
        """On another thread, since Python handles signals only in the main one, and only outside native code."""
        failures: list[BaseException] = []
        abandoned = threading.Event()

        def work(_: object) -> None:
            with self._running:
                self._frame[0] = 0
                try:
                    if not abandoned.is_set():
                        self._run_job()
                except BaseException as error:
                    failures.append(error)

        thread = threading.Thread(target=work, args=(owner,), name="einloom-0")
        try:
            try:
                thread.start()
            except RuntimeError:  # no more threads to be had
                work(owner)
            while thread.is_alive():
                thread.join(_SECONDS_BETWEEN_LOOKS)
        except BaseException as error:
            failures.append(error)
            abandoned.set()
            self._frame[0] = HOST_FAILURE
        with self._running:
            if failures:
                raise failures.pop()

    def time_parts(self, lengths: Sequence[int]) -> list[float]:
        """Run the table in consecutive parts of these lengths, and give the seconds that each took."""
        job, seconds = self._job, []
        whole = job[Job.TABLE], job[Job.STEPS]
        try:
            for length in lengths:
                job[Job.STEPS], start = length, time.perf_counter()
                self._pool.run(self._job_address, self._parallel)
                seconds.append(time.perf_counter() - start)
                job[Job.TABLE] += length * TableEntry.WORDS * INT64.itemsize
        finally:
            job[Job.TABLE], job[Job.STEPS] = whole
        return seconds
