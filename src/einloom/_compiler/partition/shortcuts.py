"""Operations that need no collective, although an operand is an unfinished sum or is split along their own axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einloom._compiler.partition.collectives import Transport
from einloom._compiler.partition.spread import Parts, Spread, Unreduced
from einloom._ir.builder import emit_one
from einloom._ir.primitive import Primitive
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._storage.layouts import Cut


def without_collective(primitive: Primitive, operands: Sequence[Spread], transport: Transport) -> list[Spread] | None:
    match primitive, operands:
        case ew.add, [a, b]:
            total = _added(a, b, transport) or _added(b, a, transport)
            return None if total is None else [total]
        case shapes.Reshape() | shapes.Permute() | shapes.Slice(), [Unreduced(kind, type_, values)]:
            moved = [emit_one(primitive, value) for value in values]
            return [Unreduced(kind, replace(moved[0].type, dtype=type_.dtype), moved)]
        case shapes.Slice(axis) | shapes.Split(axis), [Parts(cut) as parts] if axis == cut.axis:
            slices = primitive.slices() if isinstance(primitive, shapes.Split) else [primitive]
            windows: list[Spread] = [w for one in slices if (w := _window(one, parts, transport))]
            return windows if len(windows) == len(slices) else None
        case shapes.Concat(axis), _:
            return _joined(axis, operands)
    return None


def _is_open_sum(spread: Spread) -> bool:
    """Not one in 16 bits, which must be rounded before anything is added."""
    return isinstance(spread, Unreduced) and spread.kind == "sum" and spread.values[0].dtype == spread.type.dtype


def _added(a: Spread, b: Spread, transport: Transport) -> Unreduced | None:
    """Sums of sums share one all-reduce. A replicated value, such as a bias, joins the first shard's term alone."""
    if not (isinstance(a, Unreduced) and _is_open_sum(a)):
        return None
    if isinstance(b, Value):
        return replace(a, values=[ew.add(x, b) if shard == 0 else x for shard, x in zip(transport.local, a.values)])
    return replace(a, values=list(map(ew.add, a.values, b.values))) if _is_open_sum(b) else None


def _window(window: Primitive, parts: Parts, transport: Transport) -> Parts | None:
    """Each shard keeps what it has of the window."""
    match window:
        case shapes.Slice(axis, int(start), int(size), 1):
            kept = [
                range(min(max(start - span.start, 0), len(span)), min(max(start + size - span.start, 0), len(span)))
                for span in parts.cut.spans
            ]
            own = zip(transport.local, parts.values)
            values = [shapes.narrow(value, axis, kept[shard].start, len(kept[shard])) for shard, value in own]
            return Parts(Cut(axis, tuple(map(len, kept))), values)
    return None


def _joined(axis: int, operands: Sequence[Spread]) -> list[Spread] | None:
    """If the operands' elements, laid end to end, already belong to the shards in order."""
    split = [operand for operand in operands if isinstance(operand, Parts) and operand.cut.axis == axis]
    owners = [shard for operand in split for shard, size in enumerate(operand.cut.sizes) if size]
    others = [operand for operand in operands if operand not in split]
    if not split or owners != sorted(owners) or not all(isinstance(x, Value) and x.shape[axis] == 0 for x in others):
        return None
    sizes = tuple(map(sum, zip(*[operand.cut.sizes for operand in split])))
    columns = [[x for x in column if x.shape[axis] != 0] or column[:1] for column in zip(*[x.values for x in split])]
    return [Parts(Cut(axis, sizes), [shapes.concat(column, axis) for column in columns])]
