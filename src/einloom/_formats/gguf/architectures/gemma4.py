"""gemma4."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from einloom._errors import CheckpointError
from einloom._formats.config import Settings
from einloom._formats.gguf.architectures.base import (
    FULL,
    SLIDING,
    TOKEN_TABLE,
    WINDOW,
    WINDOW_PATTERN,
    GgufArchitecture,
    KeyValues,
    LinkTable,
    TensorList,
    fused_qkv,
)
from einloom._formats.gguf.architectures.experts import (
    EXPERT_SIZE,
    expert_counts,
    expert_keys,
    expert_tensors,
    fused_gate_up,
)
from einloom._formats.gguf.architectures.gemma3 import GEMMA_BLOCK, LOGIT_CAP, WINDOW_THETA, window_rope
from einloom._formats.gguf.links import FusedTensor
from einloom._formats.gguf.rope import DIVISORS, STILL, read_divisors, rope_parameters

_SHARED, _PER_LAYER = "attention.shared_kv_layers", "embedding_length_per_layer_input"
_KV_HEADS, _MLP_SIZE = "attention.head_count_kv", "feed_forward_length"
_WINDOW_DIMS = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
_USUAL_CAP = 30.0  # llama.cpp's, where the file has none


class Gemma4File(GgufArchitecture):
    """Its plain keys are for the layers without a window."""

    name, model_type, class_name = "gemma4", "gemma4_text", "Gemma4ForCausalLM"
    harmless_keys = (*GgufArchitecture.harmless_keys, EXPERT_SIZE, "expert_used_count")
    rope_tensors, needs_rope_divisors = (DIVISORS,), True
    biases = ()

    def __init__(self, keys: Settings) -> None:
        super().__init__(keys)
        self.layer_types = [SLIDING if slides else FULL for slides in self.flags(WINDOW_PATTERN)]
        if self.layer_types[-1] != FULL:
            keys.unsupported(WINDOW_PATTERN, "the last layer must have no window")
        self.dims = {FULL: self.dim, SLIDING: keys.size(_WINDOW_DIMS[0])}
        self.shared = keys.count(_SHARED, 0)
        self.has_experts = bool(keys.count("expert_count", 0))

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        far, near = family.heads_of[FULL], family.heads_of.get(SLIDING, family.heads)
        sizes = [(family.mlp if layer < family.own_keys else family.later_mlp)["mlp"] for layer in range(family.layers)]
        keys = super().keys_of(family) | {
            _MLP_SIZE: _one_or_each(sizes),
            _KV_HEADS: _one_or_each([family.heads_of[kind].kv_heads for kind in family.layer_types]),
            "attention.key_length": far.dim,
            "attention.value_length": far.dim,
            **dict.fromkeys(_WINDOW_DIMS, near.dim),
            WINDOW: max(filter(None, family.windows), default=family.context_length),
            WINDOW_PATTERN: [kind == SLIDING for kind in family.layer_types],
            WINDOW_THETA: family.rope_of.get(SLIDING, family.rope_of[FULL]).theta,
            _SHARED: family.layers - family.own_keys,
            _PER_LAYER: family.per_layer,
            LOGIT_CAP: family.logit_cap or 0.0,
        }
        return keys | (expert_keys(family) | {EXPERT_SIZE: family.experts.size} if family.experts else {})

    @classmethod
    def rope_of(cls, family: Any) -> Any:
        return family.rope_of[FULL]

    def obstacle(self) -> str | None:
        own = self.layer_types[: self.blocks - self.shared]
        if len(own) < 2 or (self.shared and own[-2:] != [SLIDING, FULL]):
            return "llama.cpp needs a sliding layer and then a full one just before the num_kv_shared_layers"
        return None

    def config(self, tensors: TensorList) -> KeyValues:
        config, first_full = super().config(tensors), self.layer_types.index(FULL)
        for key in _WINDOW_DIMS:
            self.keys.allow_only(key, self.dims[SLIDING])
        far = {"head_dim": self.dim, "num_key_value_heads": self._kv_heads_of(FULL)}
        config |= {
            "head_dim": self.dims[SLIDING],
            "per_layer_config": {str(layer): far for layer, kind in enumerate(self.layer_types) if kind == FULL},
            "layer_types": self.layer_types,
            "sliding_window": self.keys.size(WINDOW),
            "attention_k_eq_v": not any(f"blk.{first_full}.attn_{part}.weight" in tensors for part in ("v", "qkv")),
            "num_kv_shared_layers": self.shared,
            "use_double_wide_mlp": self.per_block(_MLP_SIZE)[-1] != self.mlp_size(),
            "hidden_size_per_layer_input": self.keys.count(_PER_LAYER),
            "vocab_size_per_layer_input": tensors[TOKEN_TABLE].shape[0],
            "enable_moe_block": self.has_experts,
            LOGIT_CAP: self.keys.real(LOGIT_CAP, _USUAL_CAP) or None,
        }
        if self.has_experts:
            config |= expert_counts(self, "num_experts", "top_k_experts")
            config["moe_intermediate_size"] = self.uniform(EXPERT_SIZE)
        return config

    def mlp_size(self) -> int:
        return self.per_block(_MLP_SIZE)[0]

    @cached_property
    def kv_heads(self) -> int:
        return self._kv_heads_of(self.layer_types[0] if SLIDING not in self.layer_types else SLIDING)

    def rope(self, tensors: TensorList) -> KeyValues:
        """The waves that stand still have a huge divisor."""
        self.keys.allow_only("rope.dimension_count", self.dim)
        self.keys.allow_only("rope.scaling.type", "none", "linear")
        divisors = read_divisors(self.keys, tensors, DIVISORS, self.dim)
        turning = divisors.count(1.0)
        if not turning or any(divisor < STILL / 2 for divisor in divisors[turning:]):
            raise CheckpointError(f'{self.keys._origin}: {DIVISORS!r} must be that of the rope_type "proportional"')
        share = 2 * turning / self.dim if 2 * turning / self.dim * self.dim // 2 == turning else None
        own = {"rope_type": "proportional", "partial_rotary_factor": share or (2 * turning + 0.5) / self.dim}
        return {FULL: rope_parameters(self.keys, {}, self.dim) | own, SLIDING: window_rope(self)}

    def outer_tensors(self) -> LinkTable:
        return super().outer_tensors() | {
            "per_layer_token_embd": "model.embed_tokens_per_layer",
            "per_layer_model_proj": "model.per_layer_model_projection",
            "per_layer_proj_norm": "model.per_layer_projection_norm",
        }

    def block_tensors(self) -> LinkTable:
        return {
            **GEMMA_BLOCK,
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "layer_output_scale.weight": "layer_scalar",
            "ffn_gate_inp": "router.proj",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            **expert_tensors("experts.gate_up_proj", "experts.down_proj"),
        }

    def fused_tensors(self, block: int) -> list[FusedTensor]:
        kind = self.layer_types[block]
        attention = fused_qkv(self.heads * self.dims[kind], self._kv_heads_of(kind) * self.dims[kind])
        return [attention, fused_gate_up(self.uniform(EXPERT_SIZE), True)] if self.has_experts else [attention]

    def _kv_heads_of(self, kind: str) -> int:
        """Those of the first such layer. Any other shows in the shapes of the tensors."""
        return self.per_block(_KV_HEADS, self.heads)[self.layer_types.index(kind)]


def _one_or_each(numbers: list[int]) -> int | list[int]:
    return numbers if len(set(numbers)) > 1 else numbers[0]
