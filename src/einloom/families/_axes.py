"""How a weight's axes are stored, and how a family sees them.

{"embed": 64}                              one axis
{"kv_dim": {"kv_heads": 2, "dim": 16}}     stored as one axis, and seen as two
{"qkv_dim": [q_dim, kv_dim, kv_dim]}       stored as one axis, and seen as three weights
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import einloom as el
from einloom import Tensor
from einloom._errors import ArgumentError

WeightAxes: TypeAlias = Mapping[str, "int | Mapping[str, int] | Sequence[WeightAxes]"]


class WeightView(NamedTuple):
    """Applies to a layer's weight, to its bias and to an adapter's factors, each of which has some of the axes."""

    merged: Mapping[str, Mapping[str, int]]
    sizes: Mapping[str, int]  # of the axes as they are seen

    def __call__(self, weight: Tensor) -> Tensor:
        for axis in weight.names or ():
            if axis in self.merged:
                weight = weight.split_axis(axis, **self.merged[axis])
        return weight


class WeightParts(NamedTuple):
    """A view of each of the weights that lie one after another along the axis `fused`, or of the only one."""

    views: Sequence[WeightView]
    fused: str | None = None
    stretches: Sequence[tuple[str, int]] = ()  # each one's name for that axis, and its extent

    def __call__(self, weight: Tensor) -> list[Tensor]:
        if self.fused is None:
            return [view(weight) for view in self.views]
        names, extents = zip(*self.stretches)
        # One split, since the gradient of separate slices would fill the whole weight with zeros for each.
        pieces = el.split(weight, list(accumulate(extents[:-1])), self.fused)
        return [view(piece.rename(**{self.fused: name})) for view, piece, name in zip(self.views, pieces, names)]


def stored_sizes(axes: WeightAxes) -> dict[str, int]:
    if not isinstance(axes, Mapping):
        raise ArgumentError(f'axes are a dict of their extents, such as {{"embed": 64}}, not {axes!r:.80}')
    return {name: _extent(name, given) for name, given in axes.items()}


def view_of(axes: WeightAxes) -> WeightView:
    merged: dict[str, Mapping[str, int]] = {}
    sizes: dict[str, int] = {}
    for name, given in axes.items():
        if isinstance(given, Sequence):
            raise ArgumentError(f'the axis "{name}" is a list of parts, which is for fused_linear and fused_weight')
        if isinstance(given, Mapping):
            merged[name] = given
        sizes.update(given if isinstance(given, Mapping) else {name: given})
    return WeightView(merged, sizes)


def one_part(axes: WeightAxes) -> WeightParts:
    return WeightParts([view_of(axes)])


def listed_parts(axes: WeightAxes) -> WeightParts:
    fused = {name: given for name, given in axes.items() if isinstance(given, Sequence)}
    if len(fused) != 1:
        raise ArgumentError(f'a fused weight has one axis in parts, as in {{"qkv_dim": [q, k, v]}}, not {axes!r:.80}')
    ((axis, parts),) = fused.items()
    others = {name: given for name, given in axes.items() if name != axis}
    stretches = [stretch for part in parts for stretch in stored_sizes(part).items()]
    return WeightParts([view_of({**others, **part}) for part in parts], axis, stretches)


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
