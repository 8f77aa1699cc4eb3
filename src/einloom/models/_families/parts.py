"""What several families share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import einloom as el
from einloom import Tensor, nn
from einloom.families import Module, Settings

Activation = Callable[[Tensor], Tensor]
FULL, SLIDING = "full_attention", "sliding_attention"

_tanh_gelu = partial(nn.gelu, approximate=True)
ACTIVATIONS: dict[str, Activation] = {
    "gelu": nn.gelu,
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "quick_gelu": lambda x: nn.silu(1.702 * x) / 1.702,  # x * sigmoid(1.702 * x), but zero at -inf
    "relu": nn.relu,
    "silu": nn.silu,
    "swish": nn.silu,
}


def read_activation(config: Settings, key: str, default: str) -> Activation:
    config.allow_only(key, *ACTIVATIONS)
    return ACTIVATIONS[config.text(key, default)]


@dataclass(frozen=True)
class Heads:
    """Attention's sizes: `group` query heads share each of the `kv_heads`."""

    kv_heads: int
    group: int
    dim: int

    @property
    def q(self) -> dict[str, dict[str, int]]:
        return {"q_dim": {"kv_heads": self.kv_heads, "group": self.group, "dim": self.dim}}

    @property
    def kv(self) -> dict[str, dict[str, int]]:
        return {"kv_dim": {"kv_heads": self.kv_heads, "dim": self.dim}}


def read_grouped_heads(config: Settings) -> Heads:
    embed, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if "head_dim" not in config and embed % (2 * heads):
        config.invalid("hidden_size", f"an even multiple of num_attention_heads ({heads})")
    dim = config.size("head_dim", embed // heads)
    if dim % 2:
        config.invalid("head_dim", "even")
    return Heads(kv_heads, heads // kv_heads, dim)


def read_equal_heads(config: Settings, embed_key: str, heads_key: str) -> Heads:
    """Heads that divide the hidden size, each with keys and values of its own."""
    embed, heads = config.size(embed_key), config.size(heads_key)
    if embed % heads:
        config.invalid(embed_key, f"a multiple of {heads_key} ({heads})")
    config.allow_only("head_dim", embed // heads)
    return Heads(heads, 1, embed // heads)


def read_layer_types(config: Settings, usual: Sequence[str], *kinds: str) -> list[str]:
    """`usual` has one for each layer, and stands where the config lists none."""
    types = config.texts("layer_types") or list(usual)
    if len(types) != len(usual):
        config.invalid("layer_types", f"a list with one entry for each of the {len(usual)} layers")
    if not set(types) <= set(kinds):
        config.unsupported("layer_types", f"einloom implements {' and '.join(kinds)} for this family")
    return types


def every(period: int, layers: int, kind: str, otherwise: str) -> list[str]:
    return [otherwise if (layer + 1) % period else kind for layer in range(layers)]


def read_window(config: Settings) -> int | None:
    return config.size("sliding_window") if "sliding_window" in config else None


def read_windows(config: Settings, usual: Sequence[str]) -> list[int | None]:
    types = read_layer_types(config, usual, FULL, SLIDING)
    return [config.size("sliding_window") if kind == SLIDING else None for kind in types]


def layer_norm(p: Module, x: Tensor, eps: float, *, bias: bool = True) -> Tensor:
    embed = {"embed": x.sizes["embed"]}
    return nn.layer_norm(x, p.weight("weight", embed), p.weight("bias", embed) if bias else None, "embed", eps)


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * el.tanh(x / cap)


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, of which a router picks some for each token."""

    count: int
    chosen: int
    size: int
    has_gate_apart: bool = False  # from a GGUF file, in which the halves of the first stack differ in format

    def scores(self, p: Module, router: str, x: Tensor, *, bias: bool = False) -> Tensor:
        """A router's logits, along "route"."""
        return p.linear(router, x, {"embed": x.sizes["embed"]}, {"route": self.count}, bias=bias, exact=True)

    def route(self, scores: Tensor, *, normalised: bool = True) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts, along "choice". The weights are shares among the chosen, or among all."""
        best, chosen = el.top_k(scores, self.chosen, axis="route")
        weights = nn.softmax(best, "route") if normalised else el.exp(best - nn.logsumexp(scores, "route"))
        return weights.rename(route="choice"), chosen.rename(route="choice")

    def mixture(
        self,
        p: Module,
        x: Tensor,
        routing: tuple[Tensor, Tensor],
        activation: Activation = nn.silu,
        names: tuple[str, str] = ("gate_up_proj", "down_proj"),
    ) -> Tensor:
        (weights, chosen), embed, inner = routing, {"embed": x.sizes["embed"]}, {"expert_mlp": self.size}
        if self.has_gate_apart:
            gate, up = (p.experts(f"{names[0]}.{part}", x, chosen, self.count, embed, inner) for part in ("gate", "up"))
        else:
            gate, up = p.fused_experts(names[0], x, chosen, self.count, embed, {"gate_up": [inner, inner]})
        return (p.experts(names[1], activation(gate) * up, chosen, self.count, inner, embed) * weights).sum("choice")


def read_experts(config: Settings, count_key: str, chosen_key: str, size_key: str) -> Experts:
    count, chosen = config.size(count_key), config.size(chosen_key)
    if chosen > count:
        config.invalid(chosen_key, f"at most {count_key} ({count})")
    return Experts(count, chosen, config.size(size_key), config.flag("einloom_gate_apart", False))
