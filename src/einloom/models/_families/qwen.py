"""Qwen2, a Llama with biased queries, keys and values, and Qwen3, which normalises each head's queries and keys."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from einloom import Tensor, nn
from einloom._formats.config import Settings
from einloom.models._architecture.layers import Weights
from einloom.models._architecture.lora import ParamShape
from einloom.models._families.llama import Llama, read_llama_like


@dataclass(frozen=True)
class Qwen2(Llama):
    pass


@dataclass(frozen=True)
class Qwen3(Llama):
    def project(self, p: Weights, x: Tensor) -> list[Tensor]:
        q, k, v = super().project(p, x)
        q = nn.rms_norm(q, p["q_norm.weight"], axis="dim", eps=self.norm_eps)
        k = nn.rms_norm(k, p["k_norm.weight"], axis="dim", eps=self.norm_eps)
        return [q, k, v]

    def block_norms(self) -> Iterator[ParamShape]:
        yield from super().block_norms()
        yield "self_attn.q_norm.weight", {"dim": self.dim}
        yield "self_attn.k_norm.weight", {"dim": self.dim}


def read_qwen2(config: Settings) -> Qwen2:
    return Qwen2(**_read_shared(config), qkv_bias=True, output_bias=False, mlp_bias=False)


def read_qwen3(config: Settings) -> Qwen3:
    biased, shared = config.flag("attention_bias", False), _read_shared(config.with_defaults(head_dim=128))
    return Qwen3(**shared, qkv_bias=biased, output_bias=biased, mlp_bias=False)


def _read_shared(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(num_key_value_heads=32, max_position_embeddings=32_768, sliding_window=4096)
    shared = read_llama_like(config)
    config.allow_only("use_mrope", False)
    if set(config.texts("layer_types")) - {"full_attention"}:
        config.unsupported("layer_types", "einloom attends to the whole context in every layer")
    # Published configs name a window and then switch it off, or start it after the last layer.
    slides = config.flag("use_sliding_window", False) and "layer_types" not in config
    narrow = config.size("sliding_window", shared["context_length"]) < shared["context_length"]
    if slides and narrow and config.real("max_window_layers", 28) < shared["layers"]:
        config.unsupported("use_sliding_window", "einloom attends to the whole context")
    return shared
