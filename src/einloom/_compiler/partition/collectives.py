"""All-reduce and all-gather as operations, and how a transport spells them.

Each collective takes a token from the one before it. Ranks compile different programs, and the chain is what makes
all of them keep every collective, in one order.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import field
from functools import reduce
from typing import Any

from einloom._ir.builder import build
from einloom._ir.primitive import Composite
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.mpi import MpiCall
from einloom._ops.shapes import concat, with_extent
from einloom._records import record
from einloom._storage.dtypes import INT64
from einloom._storage.layouts import Cut

TOKEN = TensorType(INT64, ())


class Transport(ABC):
    """Joins `count` shards, of which this process runs those in `local`. `parts` always has one for each of these."""

    count: int
    local: range

    @abstractmethod
    def emit_all_reduce(self, token: Value, parts: Sequence[Value]) -> tuple[Value, Value]: ...

    @abstractmethod
    def emit_all_gather(self, token: Value, parts: Sequence[Value], cut: Cut) -> tuple[Value, Value]: ...

    def vote(self) -> MpiCall | None:
        """The all-reduce of integers by which processes take the same way at a branch, if there are several.

        Their own predicates could differ, in the last bit of a float or because one of them has failed.
        """
        types = TOKEN, TensorType(INT64, (2,))
        graph = build(lambda token, counts: self.emit_all_reduce(token, [counts]), types)
        return next((primitive for primitive in graph.primitives() if isinstance(primitive, MpiCall)), None)


class Threads(Transport):
    """All shards in one program. Their kernels share a wave, so the worker threads run them side by side."""

    def __init__(self, count: int) -> None:
        self.count, self.local = count, range(count)

    def emit_all_reduce(self, token: Value, parts: Sequence[Value]) -> tuple[Value, Value]:
        return token, reduce(ew.add, parts)

    def emit_all_gather(self, token: Value, parts: Sequence[Value], cut: Cut) -> tuple[Value, Value]:
        return token, concat(parts, cut.axis)


@record
class AllReduce(Composite):
    """`(token, *parts) -> (token, the sum over all shards)`."""

    name = "all_reduce"
    transport: Transport = field(repr=False)

    def infer(self, token: TensorType, *parts: TensorType) -> Sequence[TensorType]:
        return token, parts[0]

    def decompose(self, token: Value, *parts: Value, **_: Any) -> Sequence[Value]:
        return self.transport.emit_all_reduce(token, parts)


@record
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
