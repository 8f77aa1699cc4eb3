"""Rotary position embeddings: their settings, and the angles that follow."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._formats.config import Settings


@dataclass(frozen=True)
class Llama3Bands:
    """Waves that turn fewer than `low` times within the original context are slowed in full, those that turn more
    than `high` times not at all, and those between in proportion.
    """

    low: float
    high: float
    original_context: int


@dataclass(frozen=True)
class RotaryPositions:
    dim: int
    theta: float
    slowdown: float | tuple[float, ...] = 1.0  # of all frequencies, or of each
    bands: Llama3Bands | None = None

    def cos_and_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        frequencies = el.tensor(self.frequencies(), names=("dim",))
        angles = positions.astype("float32").expand(dim=self.dim // 2) * frequencies
        return el.cos(angles), el.sin(angles)

    def frequencies(self) -> NDArray[np.float32]:
        """In float32 and in Transformers' order of operations: a far position magnifies the last bit."""
        exponents = np.arange(0, self.dim, 2, dtype=np.float32) / self.dim
        plain = 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        slowdown = np.array(self.slowdown, np.float32)
        if self.bands is None:
            return (plain / slowdown).astype(np.float32)
        turns = self.bands.original_context / (2 * math.pi / plain)
        kept = np.clip((turns - self.bands.low) / (self.bands.high - self.bands.low), 0, 1)
        return np.asarray((1 - kept) * plain / slowdown + kept * plain, np.float32)


def read_rope(config: Settings, dim: int, context_length: int) -> RotaryPositions:
    rope = _rope_section(config)
    for settings in (config, rope):
        settings.allow_only("partial_rotary_factor", 1)
    return _read_scaling(config, rope, dim, config.number("rope_theta", 10_000.0), context_length)


def read_partial_rope(config: Settings, dim: int, context_length: int) -> RotaryPositions:
    """GPT-NeoX's, which turns only the first features of a head, and has older names for its settings."""
    rope = _rope_section(config)
    settings, key = (rope, "partial_rotary_factor") if "partial_rotary_factor" in rope else (config, "rotary_pct")
    share = settings.number(key, 0.25)
    if share > 1 or int(dim * share) % 2 or not int(dim * share):
        settings.invalid(key, f"a share of the head's {dim} features that is an even number of them")
    theta = config.number("rotary_emb_base", 10_000.0)
    # Transformers ignores these two at the top of such a config, where some of its versions wrote copies.
    config.allow_only("partial_rotary_factor", share)
    config.allow_only("rope_theta", rope.number("rope_theta", theta))
    return _read_scaling(config, rope, int(dim * share), theta, context_length)


def _rope_section(config: Settings) -> Settings:
    """Older configs have `rope_theta` and `rope_scaling`; newer ones put both into `rope_parameters`."""
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    for key, value in rope.values.items():
        if isinstance(value, dict):
            rope.unsupported(key, "all layers must share their RoPE settings")
    config.allow_only("rope_interleaved", False)
    rope.allow_only("mrope_section")
    return rope


def _read_scaling(
    config: Settings, rope: Settings, dim: int, outer_theta: float, context_length: int
) -> RotaryPositions:
    kind_key = "rope_type" if "rope_type" in rope else "type"
    kind, theta = rope.text(kind_key, "default"), rope.number("rope_theta", outer_theta)
    if kind == "longrope" and rope.values.get("attention_factor") == 1:
        rope.allow_only("long_factor", rope.values.get("short_factor"))
        if len(each := rope.reals("long_factor")) != dim // 2 or min(each) <= 0:
            rope.invalid("long_factor", f"{dim // 2} positive numbers")
        return RotaryPositions(dim, theta, tuple(each))
    rope.allow_only(kind_key, "default", "linear", "llama3")
    if kind == "default":
        return RotaryPositions(dim, theta)
    if kind == "linear":
        return RotaryPositions(dim, theta, rope.number("factor"))
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.invalid("high_freq_factor", f"above low_freq_factor ({low})")
    original = "original_max_position_embeddings"
    original_context = config.size(original, rope.size(original, context_length))
    return RotaryPositions(dim, theta, rope.number("factor"), Llama3Bands(low, high, original_context))
