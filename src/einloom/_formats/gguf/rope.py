"""A GGUF file's rotary positions, as a config's `rope_parameters`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Protocol

from einloom._errors import CheckpointError
from einloom._formats.config import Settings
from einloom._storage.dtypes import Array

DIVISORS = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (DIVISORS, SHORT_FACTORS, LONG_FACTORS)
STILL = 1e30  # the divisor of a wave that does not turn

MAGNITUDE, ORIGINAL_CONTEXT = "rope.scaling.attn_factor", "rope.scaling.original_context_length"
# The converter writes these from the config. llama.cpp goes on with 32, 1 and true, and we with the model's own.
BETA_FAST, BETA_SLOW, TRUNCATES = (f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate"))
# The converter fills this from either of two options, one of which Transformers ignores. llama.cpp never reads it.
UNREAD_MAGNITUDE = "rope.scaling.yarn_attn_factor"
SCALING_KEYS = (
    *(MAGNITUDE, ORIGINAL_CONTEXT, BETA_FAST, BETA_SLOW, TRUNCATES, UNREAD_MAGNITUDE),
    *("rope.scale_linear", "rope.scaling.factor", "rope.scaling.finetuned", "rope.scaling.type"),
)


class ListedTensor(Protocol):
    """One that is in a file, or is about to be."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def array(self) -> Array: ...


def yarn_growth(factor: float) -> float:
    """The magnitude that YaRN has by itself. A file's own is a further factor."""
    return 1 + 0.1 * math.log(max(factor, 1))


def rope_parameters(keys: Settings, tensors: Mapping[str, ListedTensor], dim: int) -> dict[str, Any]:
    """For `dim` features that turn."""
    keys.allow_only("rope.scaling.type", "none", "linear", "yarn", "longrope")
    kind = keys.text("rope.scaling.type", "linear")
    factor = 1.0 if kind == "none" else keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 0)) or 1.0
    theta = {"rope_theta": keys.number("rope.freq_base", 10_000.0)}
    if any(name in tensors for name in ROPE_TENSORS):
        keys.allow_only("rope.scaling.type", "none", "linear", "longrope")
        return theta | _each_frequency(keys, tensors, dim, factor)
    if kind == "longrope":
        keys.unsupported("rope.scaling.type", f"the file lacks {LONG_FACTORS!r}, so convert the model again")
    if kind == "yarn":
        return theta | _yarn(keys, factor)
    keys.allow_only(MAGNITUDE, 1)
    return theta | ({"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor})


def read_divisors(keys: Settings, tensors: Mapping[str, ListedTensor], name: str, dim: int) -> list[float]:
    if name not in tensors or tensors[name].shape != (dim // 2,):
        raise CheckpointError(f"{keys._origin} needs the tensor {name!r} with the shape [{dim // 2}]")
    return list(tensors[name].array().astype(float).tolist())


def _each_frequency(keys: Settings, tensors: Mapping[str, ListedTensor], dim: int, factor: float) -> dict[str, Any]:
    """Llama 3's scaling is stored so too. Transformers takes a divisor for each frequency only as "longrope"."""
    context = keys.size("context_length")
    has_one_set = DIVISORS in tensors
    names = (DIVISORS, DIVISORS) if has_one_set else (SHORT_FACTORS, LONG_FACTORS)
    short, long = ([divisor * factor for divisor in read_divisors(keys, tensors, name, dim)] for name in names)
    original = context if has_one_set else keys.size(ORIGINAL_CONTEXT, context)
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": max(context / original, 1.0),
        "attention_factor": keys.number(MAGNITUDE, 1.0),
        "original_max_position_embeddings": original,
    }


def _yarn(keys: Settings, factor: float) -> dict[str, Any]:
    rope: dict[str, Any] = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": keys.size(ORIGINAL_CONTEXT, keys.size("context_length")),
        "beta_fast": keys.number(BETA_FAST, 32.0),
        "beta_slow": keys.number(BETA_SLOW, 1.0),
        "truncate": keys.flag(TRUNCATES, True),
    }
    if (magnitude := keys.number(MAGNITUDE, 1.0)) != 1:
        rope["attention_factor"] = magnitude * yarn_growth(factor)
    return rope
