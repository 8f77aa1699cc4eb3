"""lfm2."""

from __future__ import annotations

from typing import Any

from einloom._formats.gguf.architectures.base import (
    ATTENTION,
    FULL,
    GgufArchitecture,
    KeyValues,
    LinkTable,
    TensorList,
)
from einloom._formats.gguf.links import TensorLink

_KV_HEADS, _TAPS = "attention.head_count_kv", "shortconv.l_cache"


class Lfm2File(GgufArchitecture):
    """A block without KV heads has a convolution."""

    name, model_type, class_name = "lfm2", "lfm2", "Lfm2ForCausalLM"
    has_square_queries = True

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        kv_heads = [family.heads.kv_heads if kind == FULL else 0 for kind in family.layer_types]
        return super().keys_of(family) | {_KV_HEADS: kv_heads, _TAPS: family.taps}

    def obstacle(self) -> str | None:
        return "llama.cpp needs a conv_L_cache above 1" if self.keys.size(_TAPS) == 1 else super().obstacle()

    def config(self, tensors: TensorList) -> KeyValues:
        config = super().config(tensors)
        return config | {
            "norm_eps": config["rms_norm_eps"],
            "layer_types": [FULL if kv_heads else "conv" for kv_heads in self.per_block(_KV_HEADS)],
            "conv_L_cache": self.keys.size(_TAPS),
            "block_auto_adjust_ff_dim": False,
        }

    def outer_tensors(self) -> LinkTable:
        return {"token_embd": "model.embed_tokens", "token_embd_norm": "model.embedding_norm", "output": "lm_head"}

    def block_tensors(self) -> LinkTable:
        return ATTENTION | {
            "attn_norm": "operator_norm",
            "attn_q_norm": "self_attn.q_layernorm",
            "attn_k_norm": "self_attn.k_layernorm",
            "attn_output": "self_attn.out_proj",
            "shortconv.in_proj": "conv.in_proj",
            "shortconv.conv": TensorLink("conv.conv", unit_axis=1),
            "shortconv.out_proj": "conv.out_proj",
            "ffn_norm": "ffn_norm",
            "ffn_gate": "feed_forward.w1",
            "ffn_up": "feed_forward.w3",
            "ffn_down": "feed_forward.w2",
        }
