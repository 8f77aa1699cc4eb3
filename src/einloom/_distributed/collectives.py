"""Emitting a program's own collectives, on the values in a tree."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._control.collectives import Collective
from einloom._ir.builder import context, emit
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.shapes import map_all, rename
from einloom._ops.transfers import TransferKind
from einloom._trees import Structure, leaf_paths


def summed(values: Sequence[Value], tree: Structure, group: int, ranks: int) -> list[Value]:
    """A 16-bit float is added in float32, and rounded once."""
    terms = [ew.widen(value) for value in values]
    totals = _collective("sum", "all_reduce", values, tree, group, ranks).on_some(terms)
    return [rename(ew.cast(total, x.dtype), x.names) for total, x in zip(filter(None, totals), values)]


def stacked(values: Sequence[Value], tree: Structure, group: int, ranks: int, purpose: str) -> Sequence[Value]:
    """With a new first axis, along which each rank has its own."""
    rows = map_all([rename(value, None) for value in values], [False] * len(values), ranks)
    return emit(_collective("gather", purpose, values, tree, group, ranks), *rows) if values else []


def _collective(
    kind: TransferKind, purpose: str, values: Sequence[Value], tree: Structure, group: int, ranks: int
) -> Collective:
    leaves = tuple(
        f"{path or 'a tensor'} in {value.dtype}" + (f" with the axes {value.names}" if value.names else "")
        for path, value in zip(leaf_paths(tree), values)
    )
    # Ranks may differentiate different ones of several collectives that look alike, and must then be told.
    earlier = context.builder.operations if context.builder else ()
    place = sum(isinstance(operation.primitive, Collective) for operation in earlier)
    return Collective(kind, group, ranks, purpose, leaves, place)
