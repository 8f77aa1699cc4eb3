"""granite and granitemoe."""

from __future__ import annotations

from typing import Any

from einloom._formats.gguf.architectures.base import KeyValues, LinkTable, TensorList
from einloom._formats.gguf.architectures.experts import expert_counts, expert_keys, expert_tensors, fused_gate_up
from einloom._formats.gguf.architectures.llama import PlainLlamaFile
from einloom._formats.gguf.links import FusedTensor


class GraniteFile(PlainLlamaFile):
    name, model_type, class_name = "granite", "granite", "GraniteForCausalLM"

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        return super().keys_of(family) | {
            "attention.scale": family.scale,
            "embedding_scale": family.embedding_scale,
            "residual_scale": family.residual_scale,
            "logit_scale": family.logit_divisor,
        }

    def config(self, tensors: TensorList) -> KeyValues:
        self.keys.allow_only("rope.scaling.finetuned", True)  # here false means that there is no RoPE
        return super().config(tensors) | {
            "attention_multiplier": self.keys.real("attention.scale", 0) or self.dim**-0.5,
            "embedding_multiplier": self.keys.real("embedding_scale", 0) or 1.0,
            "residual_multiplier": self.keys.real("residual_scale", 0) or 1.0,
            "logits_scaling": self.keys.number("logit_scale"),
        }


class GraniteMoeFile(GraniteFile):
    name, model_type, class_name = "granitemoe", "granitemoe", "GraniteMoeForCausalLM"

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        return super().keys_of(family) | expert_keys(family)

    def config(self, tensors: TensorList) -> KeyValues:
        return super().config(tensors) | expert_counts(self, "num_local_experts", "num_experts_per_tok")

    def block_tensors(self) -> LinkTable:
        stacks = expert_tensors("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")
        return super().block_tensors() | stacks | {"ffn_gate_inp": "block_sparse_moe.router.layer"}

    def fused_tensors(self, block: int) -> list[FusedTensor]:
        return [*super().fused_tensors(block), fused_gate_up(self.mlp_size())]
