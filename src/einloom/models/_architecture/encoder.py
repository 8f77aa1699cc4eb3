"""The bidirectional transformer that BERT and ViT share. They differ in where they normalise, and in their input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from einloom import Tensor
from einloom._formats.config import Settings
from einloom.models._architecture.base import HEAD_AXES, Architecture, read_equal_heads
from einloom.models._architecture.layers import Activation, Weights, attention, layer_norm, linear, mlp, read_activation
from einloom.models._architecture.lora import Layer
from einloom.models._architecture.naming import Naming


@dataclass(frozen=True)
class Encoder(Architecture):
    PROJECTIONS: ClassVar[str]  # what holds a block's query, key and value layers

    activation: Activation
    qkv_bias: bool

    def attention(self, p: Weights, x: Tensor, mask: Tensor | None = None, segments: Tensor | None = None) -> Tensor:
        q, k, v = (linear(p / self.PROJECTIONS / name, x, "embed") for name in ("query", "key", "value"))
        attended = attention(self.precision, q, k.rename(seq="key"), v.rename(seq="key"), mask=mask, segments=segments)
        return linear(p / "attention.output.dense", attended, HEAD_AXES)

    def feed_forward(self, p: Weights, x: Tensor) -> Tensor:
        return mlp(p / "intermediate.dense", p / "output.dense", x, self.activation)

    def norm(self, p: Weights, x: Tensor) -> Tensor:
        return layer_norm(p, x, self.norm_eps)

    @property
    def namings(self) -> list[Naming]:
        """An encoder is adapted both with a head and without one."""
        usual = super().namings
        return [*usual, *(replace(naming, root=self.ROOT) for naming in usual)]

    def block_linears(self) -> Iterator[Layer]:
        embed, hidden = {"embed": self.embed}, {"mlp": self.mlp}
        yield Layer(f"{self.PROJECTIONS}.query", "attn_q", self.q_dim, embed, self.qkv_bias)
        yield Layer(f"{self.PROJECTIONS}.key", "attn_k", self.kv_dim, embed, self.qkv_bias)
        yield Layer(f"{self.PROJECTIONS}.value", "attn_v", self.kv_dim, embed, self.qkv_bias)
        yield Layer("attention.output.dense", "attn_output", embed, self.q_dim, bias=True)
        yield Layer("intermediate.dense", "ffn_up", hidden, embed, bias=True)
        yield Layer("output.dense", "ffn_down", embed, hidden, bias=True)


def read_encoder_fields(config: Settings) -> dict[str, Any]:
    for option in ("is_decoder", "is_causal", "add_cross_attention"):
        config.allow_only(option, False)
    return {
        **read_equal_heads(config, "hidden_size", "num_attention_heads"),
        "layers": config.layer_count("num_hidden_layers"),
        "mlp": config.size("intermediate_size"),
        "norm_eps": config.number("layer_norm_eps", 1e-12),
        "activation": read_activation(config, "hidden_act", "gelu"),
    }
