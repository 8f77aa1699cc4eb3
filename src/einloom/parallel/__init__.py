"""Parallelism by hand: collectives, sharded layers and plans. `el.jit(shard=...)` splits whole programs."""

from einloom._ir.sharding import split
from einloom._launcher import rank, size
from einloom.parallel._collectives import all_gather, all_reduce
from einloom.parallel._layers import column_parallel, row_parallel
from einloom.parallel._plan import Plan

__all__ = ["Plan", "all_gather", "all_reduce", "column_parallel", "rank", "row_parallel", "size", "split"]
