"""qwen35 and qwen35moe.

A checkpoint has the value heads of each key head together. A file has the first of every key head, then the second.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from einloom._formats.config import Settings
from einloom._formats.gguf.architectures.base import (
    ATTENTION,
    FULL,
    HEAD_NORMS,
    MLP,
    GgufArchitecture,
    KeyValues,
    LinkTable,
    TensorList,
    all_but_each,
    as_links,
    fused_qkv,
    split_block,
)
from einloom._formats.gguf.architectures.experts import EXPERT_SIZE, expert_counts, expert_keys, fused_gate_up
from einloom._formats.gguf.architectures.qwen import QWEN_EXPERTS, qwen_expert_size
from einloom._formats.gguf.links import MINUS_EXP, PLUS_ONE, AxisSwap, FusedTensor, TensorLink

_LINEAR = "linear_attention"
_RECURRENT, _SHARED_SIZE = "attention.recurrent_layers", "expert_shared_feed_forward_length"
# They share the frequencies among time, height and width, which in a text are all the token's position.
_SECTIONS = [11, 11, 10, 0]


class Qwen35File(GgufArchitecture):
    name, model_type, class_name = "qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM"
    harmless_keys = (
        *GgufArchitecture.harmless_keys,
        *("full_attention_interval", "rope.dimension_sections", "feed_forward_length"),
        # Ollama's
        *("mrope_sections", "rope.mrope_section", "rope.mrope_interleaved"),
        *("image_token_id", "vision_start_token_id", "vision_end_token_id"),
    )
    biases = (*GgufArchitecture.biases, "ssm_dt")
    fuses_projections = True

    def __init__(self, keys: Settings) -> None:
        super().__init__(keys)
        # Blocks after the model's own predict a further token.
        if (further := keys.count("nextn_predict_layers", 0)) >= self.blocks:
            keys.invalid("nextn_predict_layers", "less than block_count")
        self.listed_blocks, self.blocks = self.blocks, self.blocks - further
        self.key_heads, self.key_dim = keys.size("ssm.group_count"), keys.size("ssm.state_size")
        self.value_heads, self.values = keys.size("ssm.time_step_rank"), keys.size("ssm.inner_size")
        if self.values % self.value_heads:
            keys.invalid("ssm.inner_size", f"a multiple of ssm.time_step_rank ({self.value_heads})")
        self.value_dim = self.values // self.value_heads
        by_interval = all_but_each(keys.size("full_attention_interval", 4), self.blocks)
        self.is_recurrent = self.flags(_RECURRENT) if _RECURRENT in keys else by_interval

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        keys, values = family.keys["keys_dim"], family.values["values_dim"]
        value_heads = values["key_heads"] * values["group"]
        return super().keys_of(family) | {
            "ssm.conv_kernel": family.taps,
            "ssm.state_size": keys["dim"],
            "ssm.group_count": keys["key_heads"],
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": value_heads * values["value_dim"],
            _RECURRENT: [kind == _LINEAR for kind in family.layer_types],
            "full_attention_interval": 4,
            "rope.dimension_sections": _SECTIONS,
        }

    def obstacle(self) -> str | None:
        if self.key_dim != self.value_dim:
            return "llama.cpp needs linear_key_head_dim and linear_value_head_dim to be equal"
        return "llama.cpp needs a linear_conv_kernel_dim above 1" if self.keys.size("ssm.conv_kernel") == 1 else None

    def config(self, tensors: TensorList) -> KeyValues:
        self.keys.allow_only("ssm.v_head_reordered", True)
        return super().config(tensors) | {
            "layer_types": [_LINEAR if own else FULL for own in self.is_recurrent],
            "linear_conv_kernel_dim": self.keys.size("ssm.conv_kernel"),
            "linear_num_key_heads": self.key_heads,
            "linear_key_head_dim": self.key_dim,
            "linear_num_value_heads": self.value_heads,
            "linear_value_head_dim": self.value_dim,
        }

    def rope(self, tensors: TensorList) -> KeyValues:
        return self.partial_rope(tensors)

    def outer_tensors(self) -> LinkTable:
        return super().outer_tensors() | {"output_norm": TensorLink("model.norm", values=PLUS_ONE)}

    def block_tensors(self) -> LinkTable:
        norms = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"} | HEAD_NORMS
        heads = AxisSwap(self.key_heads, self.value_heads // self.key_heads)
        values = heads._replace(unit=self.value_dim)
        after_keys = values._replace(skipped=2 * self.key_heads * self.key_dim)
        return {
            **ATTENTION,
            **MLP,
            **{name: replace(link, values=PLUS_ONE) for name, link in as_links(norms).items()},
            "attn_qkv": TensorLink("linear_attn.in_proj_qkv", rows=after_keys),
            "attn_gate": TensorLink("linear_attn.in_proj_z", rows=values),
            "ssm_beta": TensorLink("linear_attn.in_proj_b", rows=heads),
            "ssm_alpha": TensorLink("linear_attn.in_proj_a", rows=heads),
            "ssm_conv1d": TensorLink("linear_attn.conv1d", rows=after_keys, unit_axis=1),
            "ssm_a": TensorLink("linear_attn.A_log", rows=heads, values=MINUS_EXP),
            "ssm_dt.bias": TensorLink("linear_attn.dt_bias", rows=heads),
            "ssm_dt": TensorLink("linear_attn.dt_bias", rows=heads),  # Ollama's spelling
            "ssm_norm": "linear_attn.norm",
            "ssm_out": TensorLink("linear_attn.out_proj", columns=values),
        }

    def fused_tensors(self, block: int) -> list[FusedTensor]:
        if not self.is_recurrent[block]:  # each query head comes with a gate
            return [fused_qkv(2 * self.heads * self.dim, self.kv_heads * self.dim)]
        projections = {"attn_qkv": 2 * self.key_heads * self.key_dim + self.values, "attn_gate": self.values}
        rates = {"ssm_beta": self.value_heads, "ssm_alpha": self.value_heads}
        form = {"is_whole_in_checkpoint": False, "is_written_whole": self.fuses_projections}
        return [
            FusedTensor("attn_qkv_gate", projections, **form),
            FusedTensor("ssm_beta_alpha", rates, **form),
        ]

    def is_extra(self, name: str) -> bool:
        block, _ = split_block(name, "blk.")
        return super().is_extra(name) or name.startswith("mtp.") or block in range(self.blocks, self.listed_blocks)


class Qwen35MoeFile(Qwen35File):
    name, model_type, class_name = "qwen35moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"
    fuses_projections = False

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        sizes = {EXPERT_SIZE: family.experts.size, _SHARED_SIZE: family.mlp["mlp"]}
        return super().keys_of(family) | expert_keys(family) | sizes

    def config(self, tensors: TensorList) -> KeyValues:
        sizes = {"moe_intermediate_size": qwen_expert_size(self), "shared_expert_intermediate_size": self.mlp_size()}
        return super().config(tensors) | expert_counts(self, "num_experts", "num_experts_per_tok") | sizes

    def mlp_size(self) -> int:
        return self.keys.count(_SHARED_SIZE, 0) or super().mlp_size()

    def block_tensors(self) -> LinkTable:
        shared: LinkTable = {f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")}
        shared["ffn_gate_inp_shexp"] = TensorLink("mlp.shared_expert_gate", unit_axis=0, drops_unit_axis=False)
        return super().block_tensors() | QWEN_EXPERTS | shared

    def fused_tensors(self, block: int) -> list[FusedTensor]:
        return [*super().fused_tensors(block), fused_gate_up(qwen_expert_size(self))]
