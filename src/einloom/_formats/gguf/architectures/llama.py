"""llama, which is also Mistral's, and its near relatives mistral3 and smollm3."""

from __future__ import annotations

from typing import Any

from einloom._formats.gguf.architectures.base import (
    MLP,
    QKV_BIASES,
    WINDOW,
    GgufArchitecture,
    KeyValues,
    TensorList,
    all_but_each,
)
from einloom._formats.gguf.rope import ROPE_TENSORS

_ROPE_PATTERN = "attention.rope_pattern"
_NO_ROPE_PERIOD = 4


class PlainLlamaFile(GgufArchitecture):
    rope_tensors = ROPE_TENSORS
    biases = (*QKV_BIASES, "attn_output", *MLP)
    rotates_pairs = True


class LlamaFile(PlainLlamaFile):
    """llama.cpp's converter drops Mistral's window. We write it, under a key that llama.cpp passes over."""

    name, model_type, class_name = "llama", "llama", "LlamaForCausalLM"

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        window = family.windows[0]
        return super().keys_of(family) | ({WINDOW: window} if window and window < family.context_length else {})

    def config(self, tensors: TensorList) -> KeyValues:
        config, window = super().config(tensors), self.keys.count(WINDOW, 0)
        if not 0 < window < config["max_position_embeddings"]:
            return config
        return config | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": window}


class Mistral3File(PlainLlamaFile):
    """The text model of Mistral Small 3. It is only read, since a llama computes the same."""

    name, model_type, class_name = "mistral3", "mistral", "MistralForCausalLM"

    def config(self, tensors: TensorList) -> KeyValues:
        return super().config(tensors) | {"sliding_window": None}


class SmolLm3File(GgufArchitecture):
    name, model_type, class_name = "smollm3", "smollm3", "SmolLM3ForCausalLM"
    rotates_pairs = True

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        return super().keys_of(family) | {_ROPE_PATTERN: family.has_rope}

    def obstacle(self) -> str | None:
        if self._has_rope() != all_but_each(_NO_ROPE_PERIOD, self.blocks):
            return "llama.cpp leaves RoPE out of every fourth layer, whatever no_rope_layers says"
        return None

    def config(self, tensors: TensorList) -> KeyValues:
        return super().config(tensors) | {"no_rope_layers": list(map(int, self._has_rope())), "pad_token_id": None}

    def _has_rope(self) -> list[bool]:
        return self.flags(_ROPE_PATTERN) if _ROPE_PATTERN in self.keys else all_but_each(_NO_ROPE_PERIOD, self.blocks)
