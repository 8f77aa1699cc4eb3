"""A program's own collectives in a sharded program. They go between replicas, and leave split tensors split."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einloom._compiler.partition.spread import Converter, Parts, Spread
from einloom._control.collectives import Collective
from einloom._errors import ShardingError, located
from einloom._ir.builder import current_location, emit
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.shapes import at_position, map_all
from einloom._ops.transfers import WHOLE_JOB
from einloom._storage.dtypes import BOOL


def across_replicas(collective: Collective, operands: Sequence[Spread], convert: Converter) -> list[Spread]:
    """The results are those of the same program without shards."""
    if collective.kind == "scatter":
        message = (
            "the gradient of all_gather differs from rank to rank, but the ranks that share a sharded function must "
            "have the same values; gather outside the function, or leave out shard="
        )
        raise ShardingError(located(message, current_location()))
    shards = convert.transport.count
    keeps_parts = collective.kind == "sum" and collective.group in (WHOLE_JOB, shards)
    spreads = [x if keeps_parts and isinstance(x, Parts) else convert.whole(x) for x in operands]
    # This process runs one shard, since it is one of several ranks.
    own = {i: x.values[0] if isinstance(x, Parts) else x for i, x in enumerate(spreads)}
    if collective.group == shards:
        own = _in_turn(collective, own, convert)
    else:
        parts = {i: own.pop(i) for i, x in enumerate(spreads) if isinstance(x, Parts)}
        own = _in_turn(collective, own, convert)
        # A sum over the job has the same term from each rank of a replica, though only one of them holds this part.
        parts = _in_turn(replace(collective, group=shards, ranks=collective.ranks // shards), parts, convert)
        own |= {i: part if part.dtype == BOOL else ew.multiply(part, shards) for i, part in parts.items()}
    return [Parts(x.cut, [own[i]]) if isinstance(x, Parts) else own[i] for i, x in enumerate(spreads)]


def _in_turn(collective: Collective, operands: dict[int, Value], convert: Converter) -> dict[int, Value]:
    """The shards' token goes along as one more tensor, which fixes its place among their collectives."""
    if not operands or collective.ranks == 1:
        return operands
    leaves = (*(collective.leaves[i] for i in operands), "a sharded program's token")
    token = map_all([convert.token], [False], collective.ranks)[0] if collective.kind == "gather" else convert.token
    *results, token = emit(replace(collective, leaves=leaves), *operands.values(), token)
    convert.token = at_position(token, 0, 0) if token.rank else token
    return dict(zip(operands, results))
