"""Dividing a step's examples among replicas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from einloom._distributed.replicas import Replicas

T = TypeVar("T")


def own_share(examples: Sequence[T], tokens_of: Callable[[T], int], replicas: Replicas) -> list[T]:
    """This replica's examples, in their order. All wait for the slowest, so the shares have about as many tokens."""
    loads, owners = [0] * replicas.count, {}
    for number in sorted(range(len(examples)), key=lambda number: -tokens_of(examples[number])):
        owners[number] = least_loaded = loads.index(min(loads))
        loads[least_loaded] += tokens_of(examples[number])
    return [example for number, example in enumerate(examples) if owners[number] == replicas.index]
