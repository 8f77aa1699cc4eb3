"""Qwen3, which normalises each head's queries and keys, and its mixture of experts."""

from __future__ import annotations

from einloom import Tensor
from einloom.families import Module, Settings
from einloom.models._families.parts import read_experts, read_window
from einloom.models._families.qwen2 import Qwen2


class Qwen3(Qwen2):
    def __init__(self, config: Settings) -> None:
        super().__init__(config.with_defaults(head_dim=128))
        self.qkv_bias = self.output_bias = config.flag("attention_bias", False)

    def project(self, p: Module, x: Tensor) -> list[Tensor]:
        q, k, v = super().project(p, x)
        return [self.norm(p / "q_norm", q, "dim"), self.norm(p / "k_norm", k, "dim"), v]


class Qwen3Moe(Qwen3):
    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(
            head_dim=None,
            num_key_value_heads=4,
            intermediate_size=6144,
            sliding_window=4096,
            num_local_experts=config.size("num_experts", 128),
            num_experts_per_tok=8,
            moe_intermediate_size=768,
        )
        super().__init__(config.with_values(layer_types=None))
        self.windows = [read_window(config) if config.flag("use_sliding_window", False) else None] * self.layers
        self.experts = read_experts(config, "num_local_experts", "num_experts_per_tok", "moe_intermediate_size")
        self.normalises_choices = config.flag("norm_topk_prob", False)
        step, dense = config.size("decoder_sparse_step", 1), config.integers("mlp_only_layers")
        self.is_sparse = [(layer + 1) % step == 0 and layer not in dense for layer in range(self.layers)]

    def feed_forward(self, p: Module, x: Tensor, layer: int) -> Tensor:
        if not self.is_sparse[layer]:
            return super().feed_forward(p, x, layer)
        routing = self.experts.route(self.experts.scores(p, "gate", x), normalised=self.normalises_choices)
        return self.experts.mixture(p / "experts", x, routing)
