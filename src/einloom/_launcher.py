"""What `mpiexec` or `srun` has told this process, and how a failure here ends the whole job.

This runs when einloom is imported, since a rank that fails before it has started MPI leaves the others waiting too.
"""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

# Replaced once MPI has started. It takes the text for stderr and the exit status.
Ending = Callable[[str, int], NoReturn]


def _count(*names: str) -> int | None:
    found = (re.match(r"\d+", os.environ.get(name, "")) for name in names)
    return next((int(match[0]) for match in found if match), None)


def world_size() -> int:
    return _count("PMI_SIZE", "OMPI_COMM_WORLD_SIZE") or ("PMIX_RANK" in os.environ and _count("SLURM_NTASKS")) or 1


def size() -> int:
    """The number of ranks under `mpiexec`, and else 1."""
    return world_size()


def rank() -> int:
    """This process's number under `mpiexec`, and else 0."""
    return (_count("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK") or 0) if world_size() > 1 else 0


def rank_on_this_host() -> int:
    names = "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"
    return (_count(*names) or 0) if world_size() > 1 else 0


def ranks_on_this_host() -> int:
    names = "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"
    return (_count(*names) or 1) if world_size() > 1 else 1


def report(cause: str) -> None:
    if cause:
        print(cause, file=sys.stderr, flush=True)


def _end_without_mpi(cause: str, status: int) -> NoReturn:
    report(cause)
    if world_size() > 1:
        # A launcher ends the other ranks when one dies of a signal, but not when it merely exits.
        sys.stdout.flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    sys.exit(status)


end_job: Ending = _end_without_mpi


def end_job_on_uncaught_exceptions() -> None:
    process, previous = os.getpid(), sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != process:
            previous(kind, error, trace)
            return
        import traceback

        end_job(f"rank {rank()} failed:\n" + "".join(traceback.format_exception(error)).rstrip(), 1)

    if world_size() > 1:
        sys.excepthook = hook
