"""How a weight's axes are stored, and how a family sees them.

{"embed": 64}                              one axis
{"kv_dim": {"kv_heads": 2, "dim": 16}}     stored as one axis, and seen as two
{"qkv_dim": [q_dim, kv_dim, kv_dim]}       stored as one axis, and seen as three weights
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from einloom import Tensor
from einloom._errors import ArgumentError

WeightAxes: TypeAlias = Mapping[str, "int | Mapping[str, int] | Sequence[WeightAxes]"]


class _Stretch(NamedTuple):
    """Some of a fused axis, which is seen under a name of its own."""

    axis: str
    span: slice
    name: str


@dataclass(frozen=True)
class WeightView:
    """Applies to a layer's weight, to its bias and to an adapter's factors, each of which has some of the axes."""

    merged: Mapping[str, Mapping[str, int]]
    sizes: Mapping[str, int]  # of the axes as they are seen
    stretch: _Stretch | None = None

    def __call__(self, weight: Tensor) -> Tensor:
        if (own := self.stretch) and own.axis in weight.sizes:
            weight = weight[{own.axis: own.span}].rename(**{own.axis: own.name})
        for axis in weight.names or ():
            if axis in self.merged:
                weight = weight.split_axis(axis, **self.merged[axis])
        return weight


def stored_sizes(axes: WeightAxes) -> dict[str, int]:
    if not isinstance(axes, Mapping):
        raise ArgumentError(f'axes are a dict of their extents, such as {{"embed": 64}}, not {axes!r:.80}')
    return {name: _extent(name, given) for name, given in axes.items()}


def view_of(axes: WeightAxes, stretch: _Stretch | None = None) -> WeightView:
    merged: dict[str, Mapping[str, int]] = {}
    sizes: dict[str, int] = {}
    for name, given in axes.items():
        if isinstance(given, Sequence):
            raise ArgumentError(f'the axis "{name}" is a list of parts, which is for fused_linear and fused_weight')
        if isinstance(given, Mapping):
            merged[name] = given
        sizes.update(given if isinstance(given, Mapping) else {name: given})
    return WeightView(merged, sizes, stretch)


def views_of_parts(axes: WeightAxes) -> list[WeightView]:
    fused = {name: given for name, given in axes.items() if isinstance(given, Sequence)}
    if len(fused) != 1:
        raise ArgumentError(f'a fused weight has one axis in parts, as in {{"qkv_dim": [q, k, v]}}, not {axes!r:.80}')
    ((axis, parts),) = fused.items()
    others = {name: given for name, given in axes.items() if name != axis}
    extents = [_extent(axis, [part]) for part in parts]
    views = []
    for part, extent, stop in zip(parts, extents, accumulate(extents)):
        (name,) = part
        views.append(view_of({**others, **part}, _Stretch(axis, slice(stop - extent, stop), name)))
    return views


def _extent(name: str, given: Any) -> int:
    match given:
        case int() if given > 0:
            return given
        case Mapping() if given and all(isinstance(extent, int) and extent > 0 for extent in given.values()):
            return int(math.prod(given.values()))
        case [*parts] if parts and all(isinstance(part, Mapping) and len(part) == 1 for part in parts):
            return sum(extent for part in parts for extent in stored_sizes(part).values())
    raise ArgumentError(
        f'the axis "{name}" needs a positive extent, a dict of the axes that it merges, or a list of parts with one '
        f"axis each, not {given!r:.80}"
    )
