"""gpt-oss."""

from __future__ import annotations

from typing import Any

from einloom._formats.gguf.architectures.base import (
    ATTENTION,
    QKV_BIASES,
    WINDOW,
    WINDOW_PATTERN,
    GgufArchitecture,
    KeyValues,
    LinkTable,
    TensorList,
    window_keys,
)
from einloom._formats.gguf.architectures.experts import (
    EXPERT_SIZE,
    GATE_UP,
    expert_counts,
    expert_keys,
    fused_gate_up,
)
from einloom._formats.gguf.links import AxisSwap, FusedTensor, TensorLink
from einloom._formats.gguf.rope import TRUNCATES

_PERIOD = 2


class GptOssFile(GgufArchitecture):
    name, model_type, class_name = "gpt-oss", "gpt_oss", "GptOssForCausalLM"
    harmless_keys = (*GgufArchitecture.harmless_keys, "feed_forward_length")
    biases = (*QKV_BIASES, "attn_output", "ffn_gate_inp", GATE_UP, "ffn_down_exps")
    needs_head = True

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        windows = window_keys(family, _PERIOD) or {WINDOW: 1, WINDOW_PATTERN: [False] * family.layers}
        return super().keys_of(family) | windows | expert_keys(family) | {EXPERT_SIZE: family.experts.size}

    def config(self, tensors: TensorList) -> KeyValues:
        self.keys.allow_only("rope.freq_base_swa", self.keys.values.get("rope.freq_base"))
        config = super().config(tensors) | expert_counts(self, "num_local_experts", "num_experts_per_tok")
        if any(getattr(tensor, "dtype_code", None) == "MXFP4" for tensor in tensors.values()):
            config["quantization_config"] = {"quant_method": "mxfp4"}  # so that a folder gets the blocks too
        windows = {"sliding_window": self.keys.size(WINDOW), "layer_types": self.window_types(_PERIOD)}
        return config | windows | {"attention_bias": True}

    def mlp_size(self) -> int:
        return self.uniform(EXPERT_SIZE)

    def rope(self, tensors: TensorList) -> KeyValues:
        rope = super().rope(tensors)
        # The published models do not round the ends of YaRN's ramp, and their files are older than the key.
        return rope | {"truncate": self.keys.flag(TRUNCATES, False)} if "truncate" in rope else rope

    def block_tensors(self) -> LinkTable:
        in_turns = AxisSwap(self.mlp_size(), 2)  # a checkpoint has a gate's row, and then the matching row of `up`
        return ATTENTION | {
            "attn_sinks.weight": "self_attn.sinks",
            "post_attention_norm": "post_attention_layernorm",
            "ffn_gate_inp": "mlp.router",
            f"{GATE_UP}.weight": TensorLink("mlp.experts.gate_up_proj", rows=in_turns, is_transposed=True),
            f"{GATE_UP}.bias": TensorLink("mlp.experts.gate_up_proj_bias", rows=in_turns),
            "ffn_down_exps.weight": TensorLink("mlp.experts.down_proj", is_transposed=True),
            "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
        }

    def fused_tensors(self, block: int) -> list[FusedTensor]:
        return [*super().fused_tensors(block), fused_gate_up(self.mlp_size())]
