"""Low-rank updates of a model's layers. They know a layer by its checkpoint name and axes, whatever its family."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._engine.adapters import RANK
from einloom._formats.peft import PREFIX

# A layer's two factors among the engine's params, with those of all its adapters stacked.
STACKED_DOWN, STACKED_UP = "adapters.down", "adapters.up"

# A parameter's name in the checkpoint, and its axes in their stored order.
ParamShape = tuple[str, dict[str, int]]


@dataclass(frozen=True)
class Layer:
    """A matrix that an adapter can update: that of a linear layer or a convolution, or an embedding table."""

    name: str
    role: str  # its name in a plan, which is the same in every family
    outputs: Mapping[str, int]
    inputs: Mapping[str, int]
    bias: bool = False
    inputs_first: bool = False  # in a linear layer's stored matrix
    in_block: bool = True
    is_embedding: bool = False

    def shapes(self) -> Iterator[ParamShape]:
        first, second = (
            (self.inputs, self.outputs) if self.inputs_first or self.is_embedding else (self.outputs, self.inputs)
        )
        yield f"{self.name}.weight", {**first, **second}
        if self.bias:
            yield f"{self.name}.bias", dict(self.outputs)


def factor_names(layer: Layer) -> tuple[str, str]:
    """Those of A and B among a model's parameters."""
    start = f"{PREFIX}{layer.name}"
    if layer.is_embedding:
        return f"{start}.lora_embedding_A", f"{start}.lora_embedding_B"
    return f"{start}.lora_A.weight", f"{start}.lora_B.weight"


@dataclass(frozen=True)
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

    def folded_into(self, weight: Tensor, params: Mapping[str, Tensor]) -> Tensor:
        """In float32 at least: rounding to 16 bits would erase much of a small update."""
        down, up = widened(params[self.down]), widened(params[self.up])
        for axis in self._unit_axes:
            up = up[{axis: 0}]
        return widened(weight) + el.contract(up, down, RANK) * self.scale

    def stackable(self, params: Mapping[str, Tensor], dtype: str) -> dict[str, Tensor]:
        """The factors as the engine stacks them: the scale is in the first, and the depth comes before the columns."""
        layer = self.layer
        down = (widened(params[self.down]) * self.scale).transpose(*layer.inputs, RANK)
        up = params[self.up].transpose(RANK, *layer.outputs)
        return {f"{layer.name}.{STACKED_DOWN}": down.astype(dtype), f"{layer.name}.{STACKED_UP}": up.astype(dtype)}

    @property
    def _unit_axes(self) -> list[str]:
        """A convolution's B is a convolution too, whose window is one pixel."""
        return [f"unit_{axis}" for axis in list(self.layer.inputs)[1:]]


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == "float64" else x.astype("float32")
