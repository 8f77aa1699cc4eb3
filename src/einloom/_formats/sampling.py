"""How a checkpoint's authors would have it sampled. generation_config.json says so, or else a GGUF file's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# By their names in generation_config.json, which are also those of `generate`'s arguments.
GGUF_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_FLOAT32_DIGITS = 7


def recommended_sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Only what it has, and unchecked. As in Transformers, `do_sample: false` overrules a temperature."""
    given = {name: value for name in GGUF_SAMPLING_KEYS if (value := generation_config.get(name)) is not None}
    return given | {"temperature": 0.0} if generation_config.get("do_sample") is False else given


def sampling_of_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """As keys of generation_config.json. Transformers wants `do_sample` beside them, and no temperature of 0."""
    given = {name: metadata[key] for name, key in GGUF_SAMPLING_KEYS.items() if _is_usable(metadata.get(key))}
    numbers = {name: round(value, _FLOAT32_DIGITS) for name, value in given.items()}
    if numbers.get("temperature") == 0:
        return {"do_sample": False, "repetition_penalty": numbers.get("repetition_penalty", 1.0)}
    return {"do_sample": True, **numbers} if numbers else {}


def sampling_for_gguf(generation_config: Mapping[str, Any]) -> dict[str, float]:
    """llama.cpp wants an integer for top_k, and floats for the others."""
    given = {name: value for name, value in recommended_sampling(generation_config).items() if _is_usable(value)}
    return {GGUF_SAMPLING_KEYS[name]: int(value) if name == "top_k" else float(value) for name, value in given.items()}


def _is_usable(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**31
