"""All processes of an MPI job: how they start, divide into replicas, and end."""

from __future__ import annotations

import atexit
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import NoReturn

from einloom import _launcher
from einloom._distributed.heartbeat import heartbeat
from einloom._distributed.mpi_group import MpiGroup
from einloom._distributed.process_group import OneProcess, ProcessGroup
from einloom._distributed.waiting import wait, wait_until
from einloom._errors import ShardingError
from einloom._ops.transfers import GROUPS, WHOLE_JOB

_GRACE_SECONDS = 1.0  # for the other ranks to fail as well, which lets the job end in order


class MpiJob(MpiGroup):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            needed = "mpi4py and an MPI library, as in einloom's mpi extra"
            if sys.platform == "win32":
                needed = "einloom's mpi extra, and either Intel MPI (pip install impi-rt) or Microsoft MPI"
            raise ShardingError(f"running under mpiexec needs {needed} ({error})") from error
        world = MPI.COMM_WORLD
        if world.size != _launcher.world_size():
            raise ShardingError(
                f"the launcher started {_launcher.world_size()} ranks, but MPI sees {world.size}; "
                "use the mpiexec of the MPI library that mpi4py loads"
            )
        super().__init__(MPI, world, range(world.size))
        self._failures, self._failed = world.Dup(), False
        self._replicas: dict[int, ProcessGroup] = {1: OneProcess(1), self.count: self}
        self._groups: list[MpiGroup] = [self]
        GROUPS[WHOLE_JOB] = self
        self._witness = _start_witness(self._rank)
        _launcher.end_job = self._end_job
        atexit.register(self._finish)

    def replica(self, shards: int) -> ProcessGroup:
        with self._turn():
            if shards not in self._replicas:
                self.agree(f"forms replicas of {shards} shards")
                first, shard = self._rank - self._rank % shards, self._rank % shards
                self._replicas[shards] = self._group_of(range(first, first + shards))
                GROUPS[shards] = self._group_of(range(shard, self.count, shards))
            return self._replicas[shards]

    def _group_of(self, members: range) -> MpiGroup:
        """Every rank calls this, each with the group that it is in."""
        self._groups.append(MpiGroup(self._mpi, self._python.Split(members[0], self._rank), members))
        return self._groups[-1]

    def watching(self, on_silence: Callable[[str], None], seconds: float = 10) -> AbstractContextManager[None]:
        if self._mpi.Query_thread() < self._mpi.THREAD_MULTIPLE:
            return super().watching(on_silence)
        return heartbeat(self._mpi.COMM_WORLD.Dup(), on_silence, seconds)

    def ending_on_silence(self, seconds: float) -> AbstractContextManager[None]:
        return self.watching(lambda cause: self._abort(f"einloom: {cause}, so the job ends", 1), seconds)

    def _finish(self) -> None:
        """A rank that still waits for this one, in any group, gets an error instead."""
        if os.getpid() == self._process:
            if not self._failed and not self._mpi.Is_finalized():
                self._take_leave()
            self._dismiss_witness()

    def _take_leave(self) -> None:
        with self._turn():
            pending = [group.announce("has ended") for group in self._groups]
            while pending:
                wait_until(lambda: any(own.request.Test() for own in pending))
                answered = next(own for own in pending if own.request.Test())
                answered.differing()
                pending.remove(answered)

    def _end_job(self, cause: str, status: int) -> NoReturn:
        self._failed = True
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        if not self._mpi.Is_finalized() and wait(self._failures.Ibarrier(), _GRACE_SECONDS):
            if self._failures.allgather(cause).index(cause) == self._rank:
                _launcher.report(cause)
            sys.exit(status)
        self._abort(cause, status)

    def _abort(self, cause: str, status: int) -> NoReturn:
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


def _start_witness(rank: int) -> subprocess.Popen[bytes] | None:
    """A process that says so if this one dies without a word. The launcher's own report goes to stdout."""
    message = f"einloom: rank {rank} was killed, by a signal or by the launcher after another rank ended"
    command = ["/bin/sh", "-c", 'read -r _ || echo "$0" >&2', message]
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    except OSError:
        return None
