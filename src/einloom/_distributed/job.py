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
    if world_size() == 1:
        return OneProcess(shards)
    if shards != (ranks := job().count):
        raise ShardingError(
            f"the job has {ranks} ranks, but the number of shards is {shards}; each rank runs one shard, "
            f"so use --shards {ranks} or mpiexec -n {shards}"
        )
    return job()
