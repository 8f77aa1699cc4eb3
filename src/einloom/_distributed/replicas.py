"""Copies of a model, each on ranks of its own, which share the examples of each training step."""

from __future__ import annotations

from typing import TypeVar, cast

from einloom._distributed.collectives import summed
from einloom._distributed.job import job, processes_for
from einloom._trees import flatten, unflatten

T = TypeVar("T")


class Replicas:
    """As one of them sees them. This one is alone."""

    count = 1
    index = 0

    def summed(self, tree: T) -> T:
        """Inside a compiled function, sharded or not: each tensor's sum over the replicas, the same bits in all."""
        return tree

    def exchange(self, activity: str, item: T) -> list[T]:
        """Outside any program: the item of each replica's first rank, in every rank."""
        return [item]


class _AmongOthers(Replicas):
    def __init__(self, shards: int) -> None:
        self._shards, self._leads = shards, processes_for(shards).leads
        self.count, self.index = job().count // shards, job().local.start // shards

    def summed(self, tree: T) -> T:
        """A rank sums with those that hold the same shard, which lie `shards` apart."""
        tensors, structure = flatten(tree)
        totals = summed([tensor._value for tensor in tensors], structure, self._shards, self.count)
        return cast(T, unflatten(structure, [type(tensor)(total) for tensor, total in zip(tensors, totals)]))

    def exchange(self, activity: str, item: T) -> list[T]:
        return cast(list[T], job().exchange(activity, item if self._leads else None)[:: self._shards])


def replicas_for(shards: int) -> Replicas:
    return Replicas() if job().count in (1, shards) else _AmongOthers(shards)
