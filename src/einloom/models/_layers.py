"""The layers that model families share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from einloom import Tensor, contract, nn

Axes = str | tuple[str, ...]


@dataclass(frozen=True)
class Weights:
    """The parameters under one dotted name: `(p / "mlp" / "up_proj")["weight"]`.

    Checkpoints store all heads along one axis; `merged_axes` says what such an axis splits into when it is read.
    """

    params: Mapping[str, Tensor]
    merged_axes: Mapping[str, Mapping[str, int]]
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Weights:
        return Weights(self.params, self.merged_axes, f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.params

    def __getitem__(self, name: str) -> Tensor:
        weight = self.params[self.prefix + name]
        for axis in weight.names or ():
            if axis in self.merged_axes:
                weight = weight.split_axis(axis, **self.merged_axes[axis])
        return weight


def linear(p: Weights, x: Tensor, over: Axes) -> Tensor:
    """Every linear layer goes through here. The weight keeps its dtype: the compiler widens it in registers."""
    y = contract(x, p["weight"], over)
    return y + p["bias"] if "bias" in p else y


def gated_mlp(p: Weights, x: Tensor) -> Tensor:
    hidden = nn.silu(linear(p / "gate_proj", x, "embed")) * linear(p / "up_proj", x, "embed")
    return linear(p / "down_proj", hidden, "mlp")
