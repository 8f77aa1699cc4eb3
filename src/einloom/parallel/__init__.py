"""Tensor parallelism by hand: sharded layers, collectives and plans. `el.jit(shard=...)` does it for whole programs."""

from einloom._ir.sharding import split
from einloom._launcher import rank
from einloom.parallel._collectives import all_gather, all_reduce
from einloom.parallel._layers import column_parallel, row_parallel
from einloom.parallel._plan import Plan

__all__ = ["Plan", "all_gather", "all_reduce", "column_parallel", "rank", "row_parallel", "split"]
