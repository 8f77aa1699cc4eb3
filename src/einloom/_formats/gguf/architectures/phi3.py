"""phi3."""

from __future__ import annotations

from typing import Any

from einloom._formats.gguf.architectures.base import (
    WINDOW,
    GgufArchitecture,
    KeyValues,
    LinkTable,
    TensorList,
    fused_qkv,
)
from einloom._formats.gguf.links import FusedTensor
from einloom._formats.gguf.rope import LONG_FACTORS, ORIGINAL_CONTEXT, SHORT_FACTORS


class Phi3File(GgufArchitecture):
    """Files have the window, although llama.cpp does not apply it."""

    name, model_type, class_name = "phi3", "phi3", "Phi3ForCausalLM"
    rope_tensors = (SHORT_FACTORS, LONG_FACTORS)
    has_square_queries = True

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        return super().keys_of(family) | {WINDOW: family.windows[0] or 0, ORIGINAL_CONTEXT: family.context_length}

    def config(self, tensors: TensorList) -> KeyValues:
        return super().config(tensors) | {
            "sliding_window": self.keys.count(WINDOW, 0) or None,
            "original_max_position_embeddings": self.keys.size(ORIGINAL_CONTEXT, self.keys.size("context_length")),
            "pad_token_id": None,
        }

    def rope(self, tensors: TensorList) -> KeyValues:
        self.keys.allow_only("rope.scaling.type", "none", "linear", "longrope")  # its "yarn" would mean LongRoPE
        return self.partial_rope(tensors)

    def block_tensors(self) -> LinkTable:
        return {
            "attn_norm": "input_layernorm",
            "attn_qkv": "self_attn.qkv_proj",
            "attn_output": "self_attn.o_proj",
            "ffn_norm": "post_attention_layernorm",
            "ffn_up": "mlp.gate_up_proj",
            "ffn_down": "mlp.down_proj",
        }

    def fused_tensors(self, block: int) -> list[FusedTensor]:
        return [fused_qkv(self.heads * self.dim, self.kv_heads * self.dim, is_whole=True)]
