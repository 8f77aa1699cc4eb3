"""All-reduce and all-gather, and the interface that threads and MPI share.

Each collective takes a token from the one before it. Ranks compile different programs, and the chain is what makes
all of them keep every collective, in one order.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from einloom._ir.primitive import Composite
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.shapes import concat, with_extent
from einloom._storage.dtypes import INT64, Array
from einloom._storage.layouts import Cut

T = TypeVar("T")
TOKEN = TensorType(INT64, ())


class Transport(ABC):
    """Joins `count` shards, of which this process runs those in `local`. `parts` always has one for each of these."""

    count: int
    local: range

    @property
    def is_distributed(self) -> bool:
        return len(self.local) < self.count

    @property
    def leads(self) -> bool:
        """Whether this is the process that samples, prints and writes files."""
        return 0 in self.local

    @abstractmethod
    def emit_all_reduce(self, token: Value, parts: Sequence[Value]) -> tuple[Value, Value]: ...

    @abstractmethod
    def emit_all_gather(self, token: Value, parts: Sequence[Value], cut: Cut) -> tuple[Value, Value]: ...

    @abstractmethod
    def gather(self, parts: Sequence[Array], cut: Cut) -> Array:
        """An all-gather now, outside any program."""

    @abstractmethod
    def agree(self, activity: str) -> None:
        """Raise in every process unless all of them give the same description."""

    @abstractmethod
    def together(self, activity: str, work: Callable[[], T]) -> T:
        """Do work that has collectives in it. If it raises in one process, it does in all."""

    @abstractmethod
    def exchange(self, activity: str, item: T) -> list[T]:
        """Each process's item."""


class Threads(Transport):
    """All shards in one program. Their kernels share a stage, so the worker threads run them side by side."""

    def __init__(self, count: int) -> None:
        self.count, self.local = count, range(count)

    def emit_all_reduce(self, token: Value, parts: Sequence[Value]) -> tuple[Value, Value]:
        return token, reduce(ew.add, parts)

    def emit_all_gather(self, token: Value, parts: Sequence[Value], cut: Cut) -> tuple[Value, Value]:
        return token, concat(parts, cut.axis)

    def gather(self, parts: Sequence[Array], cut: Cut) -> Array:
        return np.concatenate(parts, cut.axis)

    def agree(self, activity: str) -> None:
        pass

    def together(self, activity: str, work: Callable[[], T]) -> T:
        return work()

    def exchange(self, activity: str, item: T) -> list[T]:
        return [item]


@dataclass(frozen=True)
class AllReduce(Composite):
    """`(token, *parts) -> (token, the sum over all shards)`."""

    name = "all_reduce"
    transport: Transport = field(repr=False)

    def infer(self, token: TensorType, *parts: TensorType) -> Sequence[TensorType]:
        return token, parts[0]

    def decompose(self, token: Value, *parts: Value, **_: Any) -> Sequence[Value]:
        return self.transport.emit_all_reduce(token, parts)


@dataclass(frozen=True)
class AllGather(Composite):
    """`(token, *parts) -> (token, the parts of all shards side by side)`."""

    name = "all_gather"
    transport: Transport = field(repr=False)
    axis: int
    sizes: tuple[int, ...]

    def infer(self, token: TensorType, *parts: TensorType) -> Sequence[TensorType]:
        return token, with_extent(parts[0], self.axis, sum(self.sizes))

    def decompose(self, token: Value, *parts: Value, **_: Any) -> Sequence[Value]:
        return self.transport.emit_all_gather(token, parts, Cut(self.axis, self.sizes))
