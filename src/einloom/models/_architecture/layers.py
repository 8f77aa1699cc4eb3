"""The layers that model families share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from einloom import Tensor, arange, contract, maximum, nn, take
from einloom._engine.adapters import RANK, by_own_adapter
from einloom._engine.stepper import ADAPTER_AXIS
from einloom._formats.config import Settings
from einloom._tensor.contraction import contract_by_name
from einloom.models._architecture.lora import STACKED_DOWN, STACKED_UP, LowRank, widened

AxisNames = str | tuple[str, ...]
Activation = Callable[[Tensor], Tensor]

_tanh_gelu = partial(nn.gelu, approximate=True)
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": nn.gelu,
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "quick_gelu": lambda x: nn.silu(1.702 * x) / 1.702,  # x * sigmoid(1.702 * x), but zero at -inf
    "relu": nn.relu,
    "silu": nn.silu,
    "swish": nn.silu,
}


class _Window(NamedTuple):
    axis: str
    part: int
    names: tuple[str, ...]  # of all the equal parts

    def of(self, weight: Tensor) -> Tensor:
        if self.axis not in weight.sizes:
            return weight
        size = weight.sizes[self.axis] // len(self.names)
        own = weight[{self.axis: slice(self.part * size, (self.part + 1) * size)}]
        return own.rename(**{self.axis: self.names[self.part]})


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
    rounded: bool  # whether products take their operands in bfloat16
    prefix: str = ""
    window: _Window | None = None
    adapters: Tensor | None = None  # in a step of the engine, each row's place among the stacked adapters

    def __truediv__(self, name: str | int) -> Weights:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.params

    def __getitem__(self, name: str) -> Tensor:
        return self.by_full_name(self.prefix + name)

    def by_full_name(self, name: str) -> Tensor:
        weight = self.params[self.aliases.get(name, name)]
        weight = self.window.of(weight) if self.window else weight
        for axis in weight.names or ():
            if axis in self.merged_axes:
                weight = weight.split_axis(axis, **self.merged_axes[axis])
        return weight

    def split(self, axis: str, *names: str) -> list[Weights]:
        """A fused layer as the layers that lie one after another along `axis`, which each has under its own name."""
        return [replace(self, window=_Window(axis, part, names)) for part in range(len(names))]

    @property
    def update(self) -> LowRank | None:
        return self.updates.get(self.prefix[:-1])


def linear(p: Weights, x: Tensor, over: AxisNames) -> Tensor:
    """Every linear layer goes through here. The weight keeps its dtype: the compiler widens it in registers."""
    contract = partial(contract_by_name, precision="bfloat16" if p.rounded else None)
    y = contract(x, p["weight"], over)
    if "bias" in p:
        y = y + p["bias"]
    if update := p.update:
        y = y + contract(contract(x, p.by_full_name(update.down), over) * update.scale, p.by_full_name(update.up), RANK)
    if p.adapters is not None and STACKED_DOWN in p:
        low = by_own_adapter(x, p[STACKED_DOWN], over, p.adapters)
        y = y + by_own_adapter(low, p[STACKED_UP], RANK, p.adapters)
    return y


def attention(precision: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    if precision == "float32" or q.dtype == "float64":
        return nn.attention(q, k, v, **options)
    return nn.attention(q.astype(precision), k.astype(precision), v.astype(precision), **options).astype(q.dtype)


def embedding(p: Weights, ids: Tensor, over: str) -> Tensor:
    x = widened(take(p["weight"], ids, axis=over))
    if update := p.update:
        low = widened(take(p.by_full_name(update.down), ids, axis=over))
        x = x + contract(low * update.scale, p.by_full_name(update.up), RANK)
    if p.adapters is not None and STACKED_DOWN in p:
        of_every_adapter = take(p[STACKED_DOWN], ids, axis=over)
        low = widened(take(of_every_adapter, maximum(p.adapters, 0), axis=ADAPTER_AXIS))
        x = x + by_own_adapter(low, p[STACKED_UP], RANK, p.adapters)
    return x


def updated_weight(p: Weights) -> Tensor:
    """A small layer's weight, with an adapter's update added to it."""
    return p.update.folded_into(p["weight"], p.params) if p.update else p["weight"]


def positions_of(ids: Tensor) -> Tensor:
    return arange(ids.sizes["seq"], dtype="int32", names=("seq",))


def layer_norm(p: Weights, x: Tensor, eps: float) -> Tensor:
    return nn.layer_norm(x, p["weight"], p["bias"], axis="embed", eps=eps)


def mlp(up: Weights, down: Weights, x: Tensor, activation: Activation) -> Tensor:
    return linear(down, activation(linear(up, x, "embed")), "mlp")


def read_activation(config: Settings, key: str, default: str) -> Activation:
    config.allow_only(key, *_ACTIVATIONS)
    return _ACTIVATIONS[config.text(key, default)]


def gated_mlp(p: Weights, x: Tensor) -> Tensor:
    hidden = nn.silu(linear(p / "gate_proj", x, "embed")) * linear(p / "up_proj", x, "embed")
    return linear(p / "down_proj", hidden, "mlp")
