"""How a value is spread over the shards, and the collectives that change that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from einloom._compiler.partition.collectives import AllGather, AllReduce, Transport
from einloom._ir.builder import emit
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.reducing import Kind
from einloom._ops.reductions import reduce
from einloom._ops.shapes import narrow, reshape, with_extent
from einloom._storage.layouts import Cut


@dataclass(frozen=True, eq=False)
class Parts:
    """Each shard has its part along an axis. `values` are those of the local shards."""

    cut: Cut
    values: Sequence[Value]


@dataclass(frozen=True, eq=False)
class Unreduced:
    """Each shard has a term of a sum, a maximum or a minimum. A 16-bit sum has float32 terms."""

    kind: Kind
    type: TensorType
    values: Sequence[Value]


Spread: TypeAlias = Value | Parts | Unreduced  # a plain value is replicated


def part_types(type_: TensorType, cut: Cut | None, transport: Transport) -> list[TensorType]:
    return [type_] if cut is None else [with_extent(type_, cut.axis, cut.sizes[shard]) for shard in transport.local]


class Converter:
    """Emits each conversion once. A nested graph needs a converter of its own, since its values stay inside it."""

    def __init__(self, transport: Transport, token: Value) -> None:
        self.transport, self.token = transport, token
        self._wholes: dict[Spread, Value] = {}

    def nested(self) -> Converter:
        inner = Converter(self.transport, self.token)
        inner._wholes = dict(self._wholes)
        return inner

    def is_pending(self, spread: Spread) -> bool:
        """Whether making it whole would still cost a collective."""
        return not isinstance(spread, Value) and spread not in self._wholes

    def whole(self, spread: Spread) -> Value:
        if isinstance(spread, Value):
            return spread
        if spread not in self._wholes:
            self._wholes[spread] = self._gathered(spread) if isinstance(spread, Parts) else self._combined(spread)
        return self._wholes[spread]

    def parts(self, spread: Spread, cut: Cut | None) -> Sequence[Value]:
        """The local parts for `cut`, or without one the whole value alone."""
        if cut is None:
            return [self.whole(spread)]
        if isinstance(spread, Parts) and spread.cut == cut:
            return spread.values
        whole, spans = self.whole(spread), cut.spans
        return [narrow(whole, cut.axis, spans[shard].start, len(spans[shard])) for shard in self.transport.local]

    def _gathered(self, parts: Parts) -> Value:
        self.token, whole = emit(AllGather(self.transport, *parts.cut), self.token, *parts.values)
        return whole

    def _combined(self, terms: Unreduced) -> Value:
        if terms.kind == "sum":
            self.token, total = emit(AllReduce(self.transport), self.token, *terms.values)
            return ew.cast(total, terms.type.dtype)
        # MPI's own maximum is free to drop NaN.
        rows = [reshape(value, (1, *value.shape)) for value in terms.values]
        return reduce(terms.kind, self._gathered(Parts(Cut(0, (1,) * self.transport.count), rows)), [0])
