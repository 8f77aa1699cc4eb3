"""Low-rank updates of a model's layers. They know a layer by its checkpoint name and axes, whatever its family."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._engine.adapters import RANK
from einloom._formats.peft import PREFIX
from einloom._records import record
from einloom.families._layer import EXPERT, Layer

_BY_EXPERT, _BY_RANK = "expert_rank", "rank_expert"
STACKED_EXPERT = "own_expert"  # among the engine's factors, which no shard divides


def factor_names(layer: Layer) -> tuple[str, str]:
    """Those of A and B among a model's parameters."""
    start = f"{PREFIX}{layer.name}"
    if layer.is_embedding:
        return f"{start}.lora_embedding_A", f"{start}.lora_embedding_B"
    return f"{start}.lora_A.weight", f"{start}.lora_B.weight"


def stacked_names(layer: Layer) -> tuple[str, str]:
    """Those of A and B among the engine's params, where the factors of all its adapters are stacked."""
    return f"{layer.name}.adapters.down", f"{layer.name}.adapters.up"


@record
class LowRank:
    """Adds `scale * up @ down` to a layer's matrix. PEFT calls `down` A, and `up` B."""

    layer: Layer
    rank: int
    scale: float

    @property
    def down(self) -> str:
        return factor_names(self.layer)[0]

    @property
    def up(self) -> str:
        return factor_names(self.layer)[1]

    def shapes(self) -> dict[str, dict[str, int]]:
        if experts := self.layer.experts:  # PEFT has the factors of all experts in one pair
            down = {_BY_EXPERT: experts * self.rank, **self.layer.inputs}
            return {self.down: down, self.up: {**self.layer.outputs, _BY_RANK: self.rank * experts}}
        up = {**self.layer.outputs, RANK: self.rank, **dict.fromkeys(self._unit_axes, 1)}
        return {self.down: {RANK: self.rank, **self.layer.inputs}, self.up: up}

    def initial(self, rng: np.random.Generator) -> dict[str, Tensor]:
        """Factors whose product is zero, drawn from PEFT's distributions."""
        down, up = (tuple(axes.values()) for axes in self.shapes().values())
        if self.layer.is_embedding:
            arrays = np.zeros(down), rng.standard_normal(up)
        else:
            arrays = rng.uniform(-1, 1, down) * math.prod(down[1:]) ** -0.5, np.zeros(up)
        return {
            name: el.tensor(array, names=tuple(axes), dtype="float32")
            for (name, axes), array in zip(self.shapes().items(), arrays)
        }

    def factors(self, params: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        down, up = params[self.down], params[self.up]
        if experts := self.layer.experts:
            down = down.split_axis(_BY_EXPERT, **{EXPERT: experts, RANK: self.rank})
            up = up.split_axis(_BY_RANK, **{RANK: self.rank, EXPERT: experts}).transpose(
                EXPERT, *self.layer.outputs, RANK
            )
        for axis in self._unit_axes:
            up = up[{axis: 0}]
        return down, up

    def folded_into(self, weight: Tensor, params: Mapping[str, Tensor]) -> Tensor:
        """In float32 at least: rounding to 16 bits would erase much of a small update."""
        down, up = map(widened, self.factors(params))
        return widened(weight) + el.contract(up, down, RANK) * self.scale

    def stackable(self, params: Mapping[str, Tensor], dtype: str) -> dict[str, Tensor]:
        """The factors as the engine stacks them: the scale is in the first, and the depth comes before the columns."""
        layer, (down, up) = self.layer, self.factors(params)
        outer = [STACKED_EXPERT] if layer.experts else []
        if outer:
            down, up = (factor.rename(**{EXPERT: STACKED_EXPERT}) for factor in (down, up))
        down = (widened(down) * self.scale).transpose(*outer, *layer.inputs, RANK)
        up = up.transpose(*outer, RANK, *layer.outputs)
        return dict(zip(stacked_names(layer), (down.astype(dtype), up.astype(dtype))))

    @property
    def _unit_axes(self) -> list[str]:
        """A convolution's B is a convolution too, whose window is one pixel."""
        return [f"unit_{axis}" for axis in list(self.layer.inputs)[1:]]


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == "float64" else x.astype("float32")
