"""gpt-oss: attention with sinks, in every other layer through a window, and experts with biases and a clamped gate."""

from __future__ import annotations

import einloom as el
from einloom import Tensor, nn
from einloom.families import Module, Settings
from einloom.models._families.llama import LlamaLike
from einloom.models._families.parts import FULL, SLIDING, every, read_experts, read_windows

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(LlamaLike):
    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(
            head_dim=64,
            num_key_value_heads=8,
            sliding_window=128,
            max_position_embeddings=131_072,
            rms_norm_eps=1e-5,
            rope_theta=150_000.0,
            rope_parameters=_USUAL_ROPE,
            num_local_experts=config.size("num_experts", 128),
            num_experts_per_tok=4,
        )
        super().__init__(config)
        self.qkv_bias = self.output_bias = config.flag("attention_bias", True)
        self.windows = read_windows(config, every(2, self.layers, FULL, otherwise=SLIDING))
        self.experts = read_experts(config, "num_local_experts", "num_experts_per_tok", "intermediate_size")
        self.steepness, self.limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)

    def sinks(self, p: Module) -> Tensor:
        return p.weight("sinks", {"heads": {"kv_heads": self.heads.kv_heads, "group": self.heads.group}})

    def feed_forward(self, p: Module, x: Tensor, layer: int) -> Tensor:
        count, size = self.experts.count, self.experts.size
        weights, chosen = self.experts.route(self.experts.scores(p, "router", x, bias=True))

        def biased(name: str, x: Tensor, inputs: dict[str, int], outputs: dict[str, int]) -> Tensor:
            product = p.experts(name, x, chosen, count, inputs, outputs, inputs_first=True)
            return product + el.take(p.weight(f"{name}_bias", {"route": count, **outputs}), chosen, axis="route")

        fused = biased("experts.gate_up_proj", x, self.embed, {"gate_up": 2 * size})
        pairs = fused.split_axis("gate_up", expert_mlp=size, part=2)
        gate, up = el.minimum(pairs[{"part": 0}], self.limit), el.clip(pairs[{"part": 1}], -self.limit, self.limit)
        hidden = gate * nn.sigmoid(gate * self.steepness) * (up + 1)
        return (biased("experts.down_proj", hidden, {"expert_mlp": size}, self.embed) * weights).sum("choice")
