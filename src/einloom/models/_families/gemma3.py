"""Gemma 3: five layers with a window to each without, and a norm on both sides of everything."""

from __future__ import annotations

import math

from einloom import Tensor
from einloom.families import Module, Settings, read_rope
from einloom.models._families.llama import LlamaLike
from einloom.models._families.parts import FULL, SLIDING, Activation, capped, every, read_activation, read_windows


class GemmaLike(LlamaLike):
    def __init__(self, config: Settings) -> None:
        config.allow_only("attn_logit_softcapping")  # which Transformers reads, and then does not apply
        config = config.with_defaults(
            num_attention_heads=8,
            num_key_value_heads=4,
            head_dim=256,
            max_position_embeddings=131_072,
            tie_word_embeddings=True,
        )
        super().__init__(config)
        self.qkv_bias = self.output_bias = config.flag("attention_bias", False)
        self.logit_cap = config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None

    def read_activation(self, config: Settings) -> Activation:
        return read_activation(config, "hidden_activation", "gelu_pytorch_tanh")

    def embed_tokens(self, p: Module, ids: Tensor) -> Tensor:
        return super().embed_tokens(p, ids) * math.sqrt(self.embed["embed"])

    def head(self, p: Module, x: Tensor) -> Tensor:
        return capped(super().head(p, x), self.logit_cap)


class Gemma3(GemmaLike):
    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(
            vocab_size=262_208, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, sliding_window=4096
        )
        super().__init__(config)
        self.scale = config.number("query_pre_attn_scalar", 256) ** -0.5
        usual = every(config.size("sliding_window_pattern", 6), self.layers, FULL, otherwise=SLIDING)
        self.windows = read_windows(config, usual)
        if config.flag("use_bidirectional_attention", False):  # as EmbeddingGemma, whose window reaches both ways
            self.causal, self.windows = False, [window and window // 2 + 1 for window in self.windows]

    def read_positions(self, config: Settings) -> None:
        near = config.with_values(rope_scaling=None, rope_theta=config.number("rope_local_base_freq", 10_000.0))
        self.window_rope = read_rope(near, self.heads.dim, layer_type=SLIDING)
        self.rope = read_rope(config.with_defaults(rope_theta=1e6), self.heads.dim, layer_type=FULL)

    def block(self, p: Module, x: Tensor, layer: int) -> Tensor:
        attended = self.attention(p / "self_attn", self.norm(p / "input_layernorm", x), layer)
        x = x + self.norm(p / "post_attention_layernorm", attended)
        fed = self.feed_forward(p / "mlp", self.norm(p / "pre_feedforward_layernorm", x), layer)
        return x + self.norm(p / "post_feedforward_layernorm", fed)

    def project(self, p: Module, x: Tensor) -> list[Tensor]:
        q, k, v = super().project(p, x)
        return [self.norm(p / "q_norm", q, "dim"), self.norm(p / "k_norm", k, "dim"), v]

    def rotate(self, p: Module, x: Tensor, layer: int) -> Tensor:
        return p.rotate(x, self.window_rope if self.windows[layer] else self.rope)

    def norm_weight(self, p: Module, axes: dict[str, int]) -> Tensor:
        return 1 + p.weight("weight", axes)
