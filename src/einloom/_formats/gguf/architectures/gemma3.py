"""gemma3."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from einloom._formats.gguf.architectures.base import (
    ATTENTION,
    FULL,
    HEAD_NORMS,
    MLP,
    SLIDING,
    WINDOW,
    GgufArchitecture,
    KeyValues,
    LinkTable,
    TensorList,
    as_links,
    window_keys,
)
from einloom._formats.gguf.links import PLUS_ONE
from einloom._formats.gguf.rope import MAGNITUDE

LOGIT_CAP, WINDOW_THETA = "final_logit_softcapping", "rope.freq_base_swa"
GEMMA_BLOCK: LinkTable = {
    **ATTENTION,
    **HEAD_NORMS,
    **MLP,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}

_PERIOD = 6
_BLOCKS_OF_27B = 62
_SCALED_CONTEXT = 131_072  # of the 4B and larger


class Gemma3File(GgufArchitecture):
    name, model_type, class_name = "gemma3", "gemma3_text", "Gemma3ForCausalLM"
    # llama.cpp does not apply the cap that some converters have copied from Gemma 2.
    harmless_keys = (*GgufArchitecture.harmless_keys, "attn_logit_softcapping")
    usual_norm_eps = 1e-6

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        cap = {LOGIT_CAP: family.logit_cap} if family.logit_cap else {}
        return super().keys_of(family) | window_keys(family, _PERIOD) | {WINDOW_THETA: family.window_rope.theta} | cap

    def config(self, tensors: TensorList) -> KeyValues:
        window, layer_types = self.keys.count(WINDOW, 0), self.window_types(_PERIOD)
        return super().config(tensors) | {
            "query_pre_attn_scalar": self.embed // self.heads if self.blocks == _BLOCKS_OF_27B else self.dim,
            "layer_types": layer_types if window else [FULL] * self.blocks,
            "sliding_window": window or self.keys.size("context_length"),
            LOGIT_CAP: self.keys.real(LOGIT_CAP, 0) or None,
        }

    def rope(self, tensors: TensorList) -> KeyValues:
        far, near, keys = super().rope(tensors), window_rope(self), self.keys
        # Ollama's own files have other keys, or none, for what the published models share.
        if "rope.freq_base" not in keys or "mm.tokens_per_image" in keys:
            far["rope_theta"] = keys.number("rope.freq_base", keys.number("rope.global.freq_base", 1e6))
            near["rope_theta"] = keys.number("rope.local.freq_base", near["rope_theta"])
            if "rope.scaling.factor" not in keys and keys.size("context_length") >= _SCALED_CONTEXT:
                far |= {"rope_type": "linear", "factor": 8.0}
        return {FULL: far, SLIDING: near}

    def outer_tensors(self) -> LinkTable:
        return _with_shifted_norms(super().outer_tensors())

    def block_tensors(self) -> LinkTable:
        return _with_shifted_norms(GEMMA_BLOCK)


def window_rope(architecture: GgufArchitecture) -> KeyValues:
    """It is never scaled."""
    architecture.keys.allow_only(MAGNITUDE, 1)  # which llama.cpp would apply here too
    return {"rope_type": "default", "rope_theta": architecture.keys.number(WINDOW_THETA, 10_000.0)}


def _with_shifted_norms(table: LinkTable) -> LinkTable:
    links = as_links(table)
    return {name: replace(link, values=PLUS_ONE) if name.endswith("_norm") else link for name, link in links.items()}
