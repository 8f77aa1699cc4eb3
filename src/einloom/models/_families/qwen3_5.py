"""Qwen3.5: three layers of the gated delta rule to each of gated attention, with a plain MLP or with experts."""

from __future__ import annotations

import einloom as el
from einloom import Tensor, nn
from einloom.families import Module, Settings, read_rope
from einloom.models._families.llama import LlamaLike
from einloom.models._families.parts import FULL, every, read_experts, read_layer_types

LINEAR = "linear_attention"


class Qwen35(LlamaLike):
    unused = ("mtp.",)  # a further block, which predicts the token after the next

    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(head_dim=256, num_key_value_heads=4, max_position_embeddings=32_768)
        config.allow_only("attn_output_gate", True)
        super().__init__(config)
        self.qkv_bias = self.output_bias = config.flag("attention_bias", False)
        usual = every(config.size("full_attention_interval", 4), self.layers, FULL, otherwise=LINEAR)
        self.layer_types = read_layer_types(config, usual, FULL, LINEAR)
        self.taps = config.size("linear_conv_kernel_dim", 4)

        key_heads, value_heads = config.size("linear_num_key_heads", 16), config.size("linear_num_value_heads", 32)
        if value_heads % key_heads:
            config.invalid("linear_num_value_heads", f"a multiple of linear_num_key_heads ({key_heads})")
        heads = {"key_heads": key_heads, "group": value_heads // key_heads}
        self.value_heads = {"value_heads": heads}
        self.keys = {"keys_dim": {"key_heads": key_heads, "dim": config.size("linear_key_head_dim", 128)}}
        self.values = {"values_dim": {**heads, "value_dim": config.size("linear_value_head_dim", 128)}}

    def read_positions(self, config: Settings) -> None:
        # Its sections for time, height and width all have the same position in a text.
        self.rope = read_rope(config, self.heads.dim, share=0.25)

    def block(self, p: Module, x: Tensor, layer: int) -> Tensor:
        h = self.norm(p / "input_layernorm", x)
        is_linear = self.layer_types[layer] == LINEAR
        x = x + (self.delta_net(p / "linear_attn", h) if is_linear else self.attention(p / "self_attn", h, layer))
        return x + self.feed_forward(p / "mlp", self.norm(p / "post_attention_layernorm", x), layer)

    def delta_net(self, p: Module, x: Tensor) -> Tensor:
        fused = {"qkv_dim": [self.keys, self.keys, self.values]}
        projected = p.fused_linear("in_proj_qkv", x, self.embed, fused)
        kernels = p.fused_weight("conv1d.weight", {**fused, "one": 1, "tap": self.taps})
        q, k, v = (nn.silu(p.short_conv(part, kernel[{"one": 0}])) for part, kernel in zip(projected, kernels))

        rate = nn.softplus(
            p.linear("in_proj_a", x, self.embed, self.value_heads) + p.weight("dt_bias", self.value_heads)
        )
        log_decay = -el.exp(p.weight("A_log", self.value_heads)) * rate
        beta = nn.sigmoid(p.linear("in_proj_b", x, self.embed, self.value_heads))
        recalled = p.gated_delta_rule(_unit(q) * q.sizes["dim"] ** -0.5, _unit(k), v, log_decay, beta)

        weight = p.weight("norm.weight", {"value_dim": v.sizes["value_dim"]})
        normed = nn.rms_norm(recalled, weight, axis="value_dim", eps=self.norm_eps)
        gate = nn.silu(p.linear("in_proj_z", x, self.embed, self.values))
        return p.linear("out_proj", normed * gate, self.values, self.embed)

    def attention(self, p: Module, x: Tensor, layer: int) -> Tensor:
        heads = self.heads
        with_gates = {"gated_q_dim": {"kv_heads": heads.kv_heads, "group": heads.group, "part": 2, "dim": heads.dim}}
        both = p.linear("q_proj", x, self.embed, with_gates, bias=self.qkv_bias)
        q, gate = both[{"part": 0}], both[{"part": 1}]
        k, v = (p.linear(name, x, self.embed, heads.kv, bias=self.qkv_bias) for name in ("k_proj", "v_proj"))
        q, k = self.norm(p / "q_norm", q, "dim"), self.norm(p / "k_norm", k, "dim")
        attended = p.attend(p.rotate(q, self.rope), p.rotate(k, self.rope), v)
        return p.linear("o_proj", attended * nn.sigmoid(gate), heads.q, self.embed, bias=self.output_bias)

    def norm_weight(self, p: Module, axes: dict[str, int]) -> Tensor:
        return 1 + p.weight("weight", axes)


class Qwen35Moe(Qwen35):
    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(
            num_key_value_heads=2, num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512
        )
        super().__init__(config.with_values(intermediate_size=config.size("shared_expert_intermediate_size", 512)))
        self.experts = read_experts(config, "num_experts", "num_experts_per_tok", "moe_intermediate_size")

    def feed_forward(self, p: Module, x: Tensor, layer: int) -> Tensor:
        routed = self.experts.mixture(p / "experts", x, self.experts.route(self.experts.scores(p, "gate", x)))
        share = nn.sigmoid(p.linear("shared_expert_gate", x, self.embed, {"one": 1}, exact=True))[{"one": 0}]
        return routed + self.gated_mlp(p / "shared_expert", x, self.mlp) * share


def _unit(x: Tensor) -> Tensor:
    return x * el.rsqrt((x * x).sum("dim") + 1e-6)
