"""The processes of an MPI job, each of which runs one shard."""

from __future__ import annotations

import atexit
import ctypes
import hashlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NoReturn, TypeVar

import numpy as np

from einloom import _launcher
from einloom._distributed.heartbeat import heartbeat
from einloom._distributed.process_group import ProcessGroup
from einloom._errors import ShardingError
from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import upper_bound
from einloom._ir.types import nbytes
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.mpi import LARGEST_COUNT, MpiCall
from einloom._storage.allocation import allocate
from einloom._storage.dtypes import INT32, INT64, INTEGERS, Array
from einloom._storage.layouts import Cut, slice_along

T = TypeVar("T")
_DATATYPES = {"int32": "INT32_T", "int64": "INT64_T", "float32": "FLOAT", "float64": "DOUBLE"}
_GRACE_SECONDS = 1.0  # for the other ranks to fail as well, which lets the job end in order
_POLL_SECONDS = 0.001
_EAGER_POLLS = 20_000


class MpiJob(ProcessGroup):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ShardingError(
                f"running under mpiexec needs mpi4py and an MPI library, as in einloom's mpi extra ({error})"
            ) from error
        world = MPI.COMM_WORLD
        if world.size != _launcher.world_size():
            raise ShardingError(
                f"the launcher started {_launcher.world_size()} ranks, but MPI sees {world.size}; "
                "use the mpiexec of the MPI library that mpi4py loads"
            )
        self._mpi: Any = MPI
        self.count, self.local, self._rank = world.size, range(world.rank, world.rank + 1), world.rank
        self._lock = threading.RLock()
        # Apart, so that a message of one kind can never be taken for another, or for one of the user's own.
        self._native, self._python, self._failures = world.Dup(), world.Dup(), world.Dup()
        self._native.Set_errhandler(MPI.ERRORS_ARE_FATAL)
        self._library, self._process, self._failed = ctypes.CDLL(MPI.__file__), os.getpid(), False
        self._witness = _start_witness(self._rank)
        _launcher.end_job = self._end_job
        atexit.register(self._finish)

    def _turn(self) -> threading.RLock:
        """The lock under which a thread speaks for this rank. A forked child would take the rank's messages."""
        if os.getpid() != self._process:
            raise ShardingError("MPI does not survive a fork; use shards only in the process that the launcher started")
        return self._lock

    def _call(self, function: Any, symbol: str, datatype: str) -> MpiCall:
        address = ctypes.cast(getattr(self._library, symbol), ctypes.c_void_p).value or 0
        objects = getattr(self._mpi, datatype), self._mpi.SUM, self._native
        # MPICH's handles are ints, some with the top bit set, which must not come out as huge numbers.
        handles = [ctypes.c_int64(handle.handle).value for handle in objects]
        return MpiCall(function, self.count, (address, *handles))

    def emit_all_reduce(self, token: Value, parts: Sequence[Value]) -> tuple[Value, Value]:
        (own,) = parts
        terms = own
        if own.dtype in INTEGERS:  # a library's sums of narrow integers need not wrap
            terms = ew.cast(own, INT64 if own.dtype.itemsize == INT64.itemsize else INT32)
        token, total = emit(self._call("all_reduce", "MPI_Allreduce", _DATATYPES[terms.dtype.name]), token, terms)
        return token, ew.cast(total, own.dtype)

    def emit_all_gather(self, token: Value, parts: Sequence[Value], cut: Cut) -> tuple[Value, Value]:
        padded = emit_one(shapes.Pad(cut.axis, 0, max(cut.sizes)), *parts)
        if upper_bound(size := nbytes(padded.type)) > LARGEST_COUNT:
            check = ew.CheckIndex(0, LARGEST_COUNT, 0, "the bytes of one shard's part in an all-gather")
            token = ew.maximum(token, emit_one(check, ew.lift(size, token.type)))
        token, stacked = emit(self._call("all_gather", "MPI_Allgather", "BYTE"), token, padded)
        rows = [shapes.reshape(shapes.narrow(stacked, 0, rank, 1), padded.shape) for rank in range(self.count)]
        return token, shapes.concat([shapes.narrow(x, cut.axis, 0, n) for x, n in zip(rows, cut.sizes)], cut.axis)

    def gather(self, parts: Sequence[Array], cut: Cut) -> Array:
        (own,) = parts
        whole = allocate((*own.shape[: cut.axis], sum(cut.sizes), *own.shape[cut.axis + 1 :]), own.dtype)
        with self._turn():
            self.agree(f"reads a split tensor, {whole.dtype}{list(whole.shape)}")
            for rank, span in enumerate(cut.spans):
                place = slice_along(whole, cut.axis, span)
                part = np.array(own, order="C") if rank == self._rank else np.empty(place.shape, own.dtype)
                data = part.reshape(-1).view(np.uint8)
                for start in range(0, data.size, LARGEST_COUNT):
                    self._python.Bcast(data[start : start + LARGEST_COUNT], rank)
                place[...] = part
        return whole

    def _differing(self, text: str) -> list[str]:
        """Each rank's text, or nothing if they are all the same."""
        own = np.frombuffer(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), INT64)
        digests = np.empty(self.count, INT64)
        with self._turn():
            _wait(self._python.Iallgather(own, digests))
            return self._python.allgather(text) if len(set(digests.tolist())) > 1 else []

    def agree(self, activity: str) -> None:
        if not (activities := self._differing(activity)):
            return
        other = next(rank for rank, found in enumerate(activities) if found != activities[0])
        raise ShardingError(
            f"rank 0 {activities[0]}, while rank {other} {activities[other]}; "
            "all ranks must load the same model, make the same calls and read the same split results"
        )

    def together(self, activity: str, work: Callable[[], T]) -> T:
        with self._turn():
            # Ranks that entered different programs would wait for ever, or add up unrelated numbers.
            self.agree(activity)
            try:
                result = work()
            except Exception as error:
                self._differing(f"{type(error).__name__}: {error}")
                raise
            for rank, failure in enumerate(self._differing("")):
                if failure:
                    raise ShardingError(f"rank {rank} failed with {failure}")
        return result

    def exchange(self, activity: str, item: T) -> list[T]:
        with self._turn():
            self.agree(activity)
            items: list[T] = self._python.allgather(item)
        return items

    def watching(self, on_silence: Callable[[str], None]) -> AbstractContextManager[None]:
        if self._mpi.Query_thread() < self._mpi.THREAD_MULTIPLE:
            return super().watching(on_silence)
        return heartbeat(self._mpi.COMM_WORLD.Dup(), on_silence)

    def _finish(self) -> None:
        """A rank that still waits for this one gets an error instead."""
        if os.getpid() == self._process:
            if not self._failed and not self._mpi.Is_finalized():
                with suppress(ShardingError):
                    self.agree("has ended")
            self._dismiss_witness()

    def _end_job(self, cause: str, status: int) -> NoReturn:
        self._failed = True
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        if not self._mpi.Is_finalized() and _wait(self._failures.Ibarrier(), _GRACE_SECONDS):
            if self._failures.allgather(cause).index(cause) == self._rank:
                _launcher.report(cause)
            sys.exit(status)
        _launcher.report(cause)
        self._dismiss_witness()
        if self._mpi.Is_finalized():
            sys.exit(status)
        time.sleep(0.1)  # for the launcher to pass the message on
        self._mpi.COMM_WORLD.Abort(status)
        os._exit(status)

    def _dismiss_witness(self) -> None:
        if self._witness is not None:
            self._witness.communicate(b"\n")
            self._witness = None


def _wait(request: Any, seconds: float = float("inf")) -> bool:
    """MPI's own wait would keep a core busy while another rank waits for a person or a disk."""
    if any(request.Test() for _ in range(_EAGER_POLLS)):
        return True
    deadline = time.monotonic() + seconds
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _start_witness(rank: int) -> subprocess.Popen[bytes] | None:
    """A process that says so if this one dies without a word. The launcher's own report goes to stdout."""
    message = f"einloom: rank {rank} was killed, by a signal or by the launcher after another rank ended"
    command = ["/bin/sh", "-c", 'read -r _ || echo "$0" >&2', message]
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    except OSError:
        return None
