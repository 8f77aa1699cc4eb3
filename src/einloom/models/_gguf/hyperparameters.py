"""An architecture as a GGUF file describes it, if llama.cpp has its equal."""

from __future__ import annotations

from dataclasses import replace
from typing import NoReturn, cast

import numpy as np

from einloom._errors import CheckpointError
from einloom._formats.config import Settings
from einloom._formats.gguf.writer import Metadata
from einloom._storage.dtypes import FLOAT32, Array
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.rope import RotaryPositions
from einloom.models._families.llama import Llama
from einloom.models._families.qwen import Qwen2, Qwen3

# By exact class, since a subclass computes something else.
FAMILY_NAMES: dict[type[Architecture], str] = {Llama: "llama", Qwen2: "qwen2", Qwen3: "qwen3"}


def require_writable(architecture: Architecture, config: Settings, source: object) -> Llama:
    def refuse(cause: str) -> NoReturn:
        raise CheckpointError(f"{source} cannot be written as GGUF: {cause}; save it to a folder instead")

    family = FAMILY_NAMES.get(type(architecture))
    if family is None:
        refuse(f"it is a {config.text('model_type')} model, and einloom writes {', '.join(FAMILY_NAMES.values())}")
    decoder = cast(Llama, architecture)
    if family != "llama" and rope_divisors(decoder) is not None:
        refuse(f"its rope_type scales each frequency on its own, which llama.cpp cannot do for {family}")
    if family != "llama" and decoder.output_bias:
        refuse(f"it has attention_bias, which llama.cpp cannot load for {family}")
    if family == "qwen2" and decoder.q_dim["q_dim"] != decoder.embed:
        refuse("llama.cpp needs a qwen2 model's head_dim times its num_attention_heads to be its hidden_size")
    return decoder


def hyperparameters(decoder: Llama) -> Metadata:
    rope = _rope_of(decoder)
    own: Metadata = {
        "block_count": decoder.layers,
        "context_length": decoder.context_length,
        "embedding_length": decoder.embed,
        "feed_forward_length": decoder.mlp,
        "vocab_size": decoder.vocab,
        "attention.head_count": decoder.kv_heads * decoder.group,
        "attention.head_count_kv": decoder.kv_heads,
        "attention.key_length": decoder.dim,
        "attention.value_length": decoder.dim,
        "attention.layer_norm_rms_epsilon": float(decoder.norm_eps),
        "rope.dimension_count": rope.dim,
        "rope.freq_base": float(rope.theta),
    }
    if rope_divisors(decoder) is None and rope.slowdown != 1:
        own |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(cast(float, rope.slowdown))}
    return {f"{FAMILY_NAMES[type(decoder)]}.{key}": value for key, value in own.items()}


def rope_divisors(decoder: Llama) -> Array | None:
    """What each frequency is divided by, unless it is the same for all."""
    rope = _rope_of(decoder)
    if rope.bands is not None:
        return replace(rope, slowdown=1.0, bands=None).frequencies() / rope.frequencies()
    return np.array(rope.slowdown, FLOAT32) if isinstance(rope.slowdown, tuple) else None


def _rope_of(decoder: Llama) -> RotaryPositions:
    assert decoder.rope is not None
    return decoder.rope
