"""The layers that model families share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from einloom import Tensor, contract, nn, take
from einloom.models._lora import RANK, LowRank

Axes = str | tuple[str, ...]


@dataclass(frozen=True)
class Weights:
    """The parameters under one dotted name: `(p / "mlp" / "up_proj")["weight"]`.

    Checkpoints store all heads along one axis; `merged_axes` says what such an axis splits into when it is read.
    `aliases` leads from the name of a tied weight to the parameter that holds it.
    """

    params: Mapping[str, Tensor]
    merged_axes: Mapping[str, Mapping[str, int]]
    aliases: Mapping[str, str]
    updates: Mapping[str, LowRank]
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Weights:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.params

    def __getitem__(self, name: str) -> Tensor:
        return self.by_full_name(self.prefix + name)

    def by_full_name(self, name: str) -> Tensor:
        weight = self.params[self.aliases.get(name, name)]
        for axis in weight.names or ():
            if axis in self.merged_axes:
                weight = weight.split_axis(axis, **self.merged_axes[axis])
        return weight

    @property
    def update(self) -> LowRank | None:
        return self.updates.get(self.prefix[:-1])


def linear(p: Weights, x: Tensor, over: Axes) -> Tensor:
    """Every linear layer goes through here. The weight keeps its dtype: the compiler widens it in registers."""
    y = contract(x, p["weight"], over)
    if "bias" in p:
        y = y + p["bias"]
    if update := p.update:
        y = y + contract(contract(x, p.by_full_name(update.down), over) * update.scale, p.by_full_name(update.up), RANK)
    return y


def embedding(p: Weights, ids: Tensor, over: str) -> Tensor:
    x = _widened(take(p["weight"], ids, axis=over))
    if update := p.update:
        low = _widened(take(p.by_full_name(update.down), ids, axis=over))
        x = x + contract(low * update.scale, p.by_full_name(update.up), RANK)
    return x


def gated_mlp(p: Weights, x: Tensor) -> Tensor:
    hidden = nn.silu(linear(p / "gate_proj", x, "embed")) * linear(p / "up_proj", x, "embed")
    return linear(p / "down_proj", hidden, "mlp")


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype == "float64" else x.astype("float32")
