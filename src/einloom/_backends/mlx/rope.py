"""RoPE through mx.fast, which takes positions, so those are first found behind the tables of a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import mlx.core as mx

from einloom._backends.mlx.arrays import Lazy
from einloom._ir.graph import Operation
from einloom._ir.primitive import Primitive
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._passes.simplify import uniform_value
from einloom._records import record
from einloom._storage.dtypes import INT32, INT64

Producers = Mapping[Value, Operation]


@record
class RopeAt(Primitive):
    """RoPE from `(x, positions, frequencies)`, which is how mx.fast.rope takes it. No position is negative."""

    name = "rope_at"
    foldable = False
    interleaved: bool

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return x


def _origin(value: Value, axes: Sequence[int], producers: Producers) -> tuple[Value, list[int]]:
    """What `value` is a broadcast or transposition of, and which of `axes` each of its own has become."""
    while value in producers:
        match producers[value].primitive:
            case shapes.Broadcast(_, own):
                axes = [axes[axis] for axis in own]
            case shapes.Permute(order):
                axes = [axes[axis] for axis in shapes.inverse(order)]
            case _:
                break
        value = producers[value].operands[0]
    return value, list(axes)


def positions_and_frequencies(cos: Value, sin: Value, producers: Producers) -> tuple[Value, Value] | None:
    """If the tables are the cosine and sine of whole positions times one frequency for each pair of features."""
    last, angles = cos.rank - 1, []
    for table, function in ((cos, ew.cos), (sin, ew.sin)):
        source, axes = _origin(table, range(cos.rank), producers)
        if source not in producers or producers[source].primitive is not function:
            return None
        angles.append(_origin(producers[source].operands[0], axes, producers))
    angle, axes = angles[0]
    if angles[0] != angles[1] or angle not in producers or producers[angle].primitive is not ew.multiply:
        return None
    factors = [_origin(factor, axes, producers) for factor in producers[angle].operands]
    for (frequencies, along), (floats, spread) in (factors, factors[::-1]):
        if along == [last] and last not in spread and floats in producers:
            made = producers[floats]
            if isinstance(made.primitive, ew.Cast) and _is_position(made.operands[0], producers):
                ordered = shapes.permute(made.operands[0], sorted(range(len(spread)), key=spread.__getitem__))
                return shapes.broadcast(ew.cast(ordered, INT32), cos.shape[:-1], sorted(spread)), frequencies
    return None


def _is_position(value: Value, producers: Producers) -> bool:
    """Whether these are integers that cannot be negative, since Metal's kernel takes them as unsigned."""
    if value.dtype not in (INT32, INT64) or value not in producers:  # a narrower one may have wrapped
        return False
    primitive, operands = producers[value].primitive, producers[value].operands
    if primitive is ew.maximum:
        return value.dtype == INT32 and any(uniform_value(x, producers) == 0 for x in operands)
    if primitive is ew.add or isinstance(primitive, ew.Cast | shapes.Broadcast | shapes.Permute | shapes.Reshape):
        return all(_is_position(operand, producers) for operand in operands)
    return isinstance(primitive, shapes.Iota)


def rope(primitive: RopeAt, x: Lazy, positions: Lazy, frequencies: Lazy) -> Lazy:
    """Each position is an entry of the batch, with an offset of its own."""
    leading = max((axis + 1 for axis, extent in enumerate(positions.shape) if extent > 1), default=0)
    offsets = mx.broadcast_to(positions, (*x.shape[:leading], *positions.shape[leading:])).reshape(-1)
    rows = x.reshape(offsets.size, -1, 1, x.shape[-1])
    options = {"traditional": primitive.interleaved, "base": None, "scale": 1.0}
    return mx.fast.rope(rows, x.shape[-1], offset=offsets, freqs=1 / frequencies, **options).reshape(x.shape)
