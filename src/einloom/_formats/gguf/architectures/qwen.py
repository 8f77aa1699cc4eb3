"""qwen2, qwen3 and qwen3moe."""

from __future__ import annotations

from typing import Any

from einloom._formats.gguf.architectures.base import HEAD_NORMS, GgufArchitecture, KeyValues, LinkTable, TensorList
from einloom._formats.gguf.architectures.experts import (
    EXPERT_SIZE,
    expert_counts,
    expert_keys,
    expert_tensors,
    fused_gate_up,
)
from einloom._formats.gguf.links import FusedTensor

QWEN_EXPERTS = {"ffn_gate_inp": "mlp.gate"} | expert_tensors("mlp.experts.gate_up_proj", "mlp.experts.down_proj")


class Qwen2File(GgufArchitecture):
    name, model_type, class_name = "qwen2", "qwen2", "Qwen2ForCausalLM"
    has_square_queries = True


class Qwen3File(GgufArchitecture):
    name, model_type, class_name = "qwen3", "qwen3", "Qwen3ForCausalLM"

    def block_tensors(self) -> LinkTable:
        return super().block_tensors() | HEAD_NORMS


class Qwen3MoeFile(Qwen3File):
    name, model_type, class_name = "qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        return super().keys_of(family) | expert_keys(family) | {EXPERT_SIZE: family.experts.size}

    def config(self, tensors: TensorList) -> KeyValues:
        own = {"moe_intermediate_size": qwen_expert_size(self), "norm_topk_prob": True}
        return super().config(tensors) | expert_counts(self, "num_experts", "num_experts_per_tok") | own

    def block_tensors(self) -> LinkTable:
        return super().block_tensors() | QWEN_EXPERTS

    def fused_tensors(self, block: int) -> list[FusedTensor]:
        return [*super().fused_tensors(block), fused_gate_up(qwen_expert_size(self))]


def qwen_expert_size(architecture: GgufArchitecture) -> int:
    if EXPERT_SIZE in architecture.keys:
        return architecture.uniform(EXPERT_SIZE)
    return architecture.uniform("feed_forward_length") // architecture.uniform("expert_used_count")
