"""Which processes a number of shards runs on."""

from __future__ import annotations

from functools import cache

from einloom._distributed.process_group import OneProcess, ProcessGroup
from einloom._errors import ShardingError
from einloom._launcher import world_size


@cache
def job() -> ProcessGroup:
    """All processes that were started together. Under `mpiexec`, the first call starts MPI."""
    if world_size() == 1:
        return OneProcess(1)
    from einloom._distributed.mpi import MpiJob

    return MpiJob()


def processes_for(shards: int) -> ProcessGroup:
    """Under `mpiexec`, the consecutive ranks that form this one's replica. All must ask for a new number together."""
    if world_size() == 1:
        return OneProcess(shards)
    if (ranks := job().count) % shards:
        raise ShardingError(
            f"the job has {ranks} ranks, which is not a multiple of the number of shards, {shards}; each rank runs one "
            f"shard, so use --shards {ranks} or mpiexec -n {shards}"
        )
    return job().replica(shards)


def require_one_replica(shards: int) -> None:
    """For work that replicas cannot share, so that they would all do the same."""
    if world_size() > 1 and shards != (ranks := job().count):
        raise ShardingError(
            f"the job has {ranks} ranks, but the number of shards is {shards}; each rank runs one shard, "
            f"so use --shards {ranks} or mpiexec -n {shards}"
        )
