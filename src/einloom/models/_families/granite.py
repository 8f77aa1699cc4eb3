"""Granite, a Llama with four multipliers, and its mixture of experts."""

from __future__ import annotations

from einloom import Tensor
from einloom.families import Module, Settings
from einloom.models._families.llama import LlamaLike
from einloom.models._families.parts import read_experts


class Granite(LlamaLike):
    feed_forward_name = "mlp"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.qkv_bias = self.output_bias = config.flag("attention_bias", False)
        self.mlp_bias = config.flag("mlp_bias", False)
        self.scale = config.number("attention_multiplier", 1.0)
        self.embedding_scale = config.number("embedding_multiplier", 1.0)
        self.residual_scale = config.number("residual_multiplier", 1.0)
        self.logit_divisor = config.number("logits_scaling", 1.0)

    def embed_tokens(self, p: Module, ids: Tensor) -> Tensor:
        return super().embed_tokens(p, ids) * self.embedding_scale

    def block(self, p: Module, x: Tensor, layer: int) -> Tensor:
        x = x + self.attention(p / "self_attn", self.norm(p / "input_layernorm", x), layer) * self.residual_scale
        fed = self.feed_forward(p / self.feed_forward_name, self.norm(p / "post_attention_layernorm", x), layer)
        return x + fed * self.residual_scale

    def head(self, p: Module, x: Tensor) -> Tensor:
        return super().head(p, x) / self.logit_divisor


class GraniteMoe(Granite):
    feed_forward_name = "block_sparse_moe"
    renamings = (
        ("input_linear.weight", "experts.gate_up_proj"),
        ("output_linear.weight", "experts.down_proj"),
        ("router.layer", "router"),
    )

    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
        super().__init__(config)
        self.experts = read_experts(config, "num_local_experts", "num_experts_per_tok", "intermediate_size")

    def feed_forward(self, p: Module, x: Tensor, layer: int) -> Tensor:
        routing = self.experts.route(self.experts.scores(p, "router.layer", x))
        return self.experts.mixture(p, x, routing, names=("input_linear.weight", "output_linear.weight"))
