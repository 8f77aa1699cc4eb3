"""Copies of a model, each on ranks of its own, which share the examples of each training step."""

from __future__ import annotations

from typing import TypeVar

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


def replicas_for(shards: int) -> Replicas:
    return Replicas()
