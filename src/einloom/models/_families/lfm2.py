"""LFM2: most layers mix tokens with a short gated convolution, and a few with attention."""

from __future__ import annotations

import math

from einloom import Tensor
from einloom.families import Module, Settings
from einloom.models._families.llama import LlamaLike
from einloom.models._families.parts import FULL, read_layer_types

CONV = "conv"


class Lfm2(LlamaLike):
    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(
            num_key_value_heads=8, max_position_embeddings=128_000, rope_theta=1e6, block_ffn_dim_multiplier=1.0
        )
        as_llama = config.with_values(
            rms_norm_eps=config.number("norm_eps", 1e-5),
            tie_word_embeddings=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
            intermediate_size=_read_mlp_size(config),
        )
        super().__init__(as_llama)
        attending = config.integers("full_attn_idxs") if "full_attn_idxs" in config else range(self.layers)
        usual = [FULL if layer in attending else CONV for layer in range(self.layers)]
        self.layer_types = read_layer_types(config, usual, FULL, CONV)
        self.taps, self.conv_bias = config.size("conv_L_cache", 3), config.flag("conv_bias", False)

    def block(self, p: Module, x: Tensor, layer: int) -> Tensor:
        h = self.norm(p / "operator_norm", x)
        is_conv = self.layer_types[layer] == CONV
        x = x + (self.convolution(p / "conv", h) if is_conv else self.attention(p / "self_attn", h, layer))
        return x + self.feed_forward(p / "feed_forward", self.norm(p / "ffn_norm", x), layer)

    def convolution(self, p: Module, x: Tensor) -> Tensor:
        channels = {"conv_dim": self.embed["embed"]}
        before, after, h = p.fused_linear("in_proj", x, self.embed, {"gates_dim": [channels] * 3}, bias=self.conv_bias)
        kernel = p.weight("conv.weight", {**channels, "one": 1, "tap": self.taps})[{"one": 0}]
        h = p.short_conv(before * h, kernel)
        if self.conv_bias:
            h = h + p.weight("conv.bias", channels)
        return p.linear("out_proj", after * h, channels, self.embed, bias=self.conv_bias)

    def attention(self, p: Module, x: Tensor, layer: int) -> Tensor:
        q, k, v = self.project(p, x)
        q, k = self.norm(p / "q_layernorm", q, "dim"), self.norm(p / "k_layernorm", k, "dim")
        attended = p.attend(p.rotate(q, self.rope), p.rotate(k, self.rope), v)
        return p.linear("out_proj", attended, self.heads.q, self.embed)

    def feed_forward(self, p: Module, x: Tensor, layer: int) -> Tensor:
        gate, up = (p.linear(name, x, self.embed, self.mlp) for name in ("w1", "w3"))
        return p.linear("w2", self.activation(gate) * up, self.mlp, self.embed)

    def final_norm(self, p: Module, x: Tensor) -> Tensor:
        return self.norm(p / "embedding_norm", x)


def _read_mlp_size(config: Settings) -> int:
    size = config.size("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return size
    size = 2 * size // 3
    if "block_ffn_dim_multiplier" not in config:
        return size
    step = config.size("block_multiple_of", 256)
    return step * math.ceil(int(config.number("block_ffn_dim_multiplier") * size) / step)
