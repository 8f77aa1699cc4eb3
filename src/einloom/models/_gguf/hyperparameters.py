"""An architecture as a GGUF file describes it, if llama.cpp has its equal."""

from __future__ import annotations

from dataclasses import replace
from typing import NoReturn, cast

import numpy as np

from einloom._errors import CheckpointError
from einloom._formats.config import Settings
from einloom._formats.gguf.writer import Metadata
from einloom._storage.dtypes import FLOAT32, Array
from einloom.families._family import Family
from einloom.families._rope import RotaryPositions, YarnBands
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.decoder import Decoder
from einloom.models._families.llama import Llama, LlamaLike
from einloom.models._families.qwen2 import Qwen2
from einloom.models._families.qwen3 import Qwen3

# By exact class, since a subclass computes something else.
FAMILY_NAMES: dict[type[Family], str] = {Llama: "llama", Qwen2: "qwen2", Qwen3: "qwen3"}


def require_writable(architecture: Architecture, config: Settings, source: object) -> Decoder:
    def refuse(cause: str) -> NoReturn:
        raise CheckpointError(f"{source} cannot be written as GGUF: {cause}; save it to a folder instead")

    family = FAMILY_NAMES.get(type(architecture.family))
    if family is None:
        refuse(f"it is a {config.text('model_type')} model, and einloom writes {', '.join(FAMILY_NAMES.values())}")
    decoder = cast(Decoder, architecture)
    own, rope = llama_like(decoder), _rope_of(decoder)
    if isinstance(rope.bands, YarnBands) or rope.long or rope.magnitude != 1 or rope.turning or any(own.windows):
        refuse("einloom does not write its rope_type or sliding_window")
    if family != "llama" and rope_divisors(decoder) is not None:
        refuse(f"its rope_type scales each frequency on its own, which llama.cpp cannot do for {family}")
    if family != "llama" and own.output_bias:
        refuse(f"it has attention_bias, which llama.cpp cannot load for {family}")
    if family == "qwen2" and own.heads.kv_heads * own.heads.group * own.heads.dim != decoder.embed:
        refuse("llama.cpp needs a qwen2 model's head_dim times its num_attention_heads to be its hidden_size")
    return decoder


def hyperparameters(decoder: Decoder) -> Metadata:
    family, rope = llama_like(decoder), _rope_of(decoder)
    own: Metadata = {
        "block_count": family.layers,
        "context_length": decoder.context_length,
        "embedding_length": decoder.embed,
        "feed_forward_length": family.mlp["mlp"],
        "vocab_size": decoder.vocab,
        "attention.head_count": family.heads.kv_heads * family.heads.group,
        "attention.head_count_kv": family.heads.kv_heads,
        "attention.key_length": family.heads.dim,
        "attention.value_length": family.heads.dim,
        "attention.layer_norm_rms_epsilon": float(family.norm_eps),
        "rope.dimension_count": rope.dim,
        "rope.freq_base": float(rope.theta),
    }
    if rope_divisors(decoder) is None and rope.slowdown != 1:
        own |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(cast(float, rope.slowdown))}
    return {f"{FAMILY_NAMES[type(family)]}.{key}": value for key, value in own.items()}


def rope_divisors(decoder: Decoder) -> Array | None:
    """What each frequency is divided by, unless it is the same for all."""
    rope = _rope_of(decoder)
    if rope.bands is not None:
        return replace(rope, slowdown=1.0, bands=None).frequencies() / rope.frequencies()
    return np.array(rope.slowdown, FLOAT32) if isinstance(rope.slowdown, tuple) else None


def _rope_of(decoder: Decoder) -> RotaryPositions:
    return llama_like(decoder).rope


def llama_like(decoder: Decoder) -> LlamaLike:
    assert isinstance(decoder.family, LlamaLike)
    return decoder.family
