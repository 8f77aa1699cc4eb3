"""Rotary position embeddings: their settings, and the angles that follow."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._checkpoints.config import Settings


@dataclass(frozen=True)
class Llama3Bands:
    """Waves that turn fewer than `low` times within the original context are slowed in full, those that turn more
    than `high` times not at all, and those between in proportion.
    """

    low: float
    high: float
    original_context: int


@dataclass(frozen=True)
class Rope:
    dim: int
    theta: float
    slowdown: float = 1.0
    bands: Llama3Bands | None = None

    def cos_and_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        frequencies = el.tensor(self.frequencies(), names=("dim",))
        angles = positions.astype("float32").expand(dim=self.dim // 2) * frequencies
        return el.cos(angles), el.sin(angles)

    def frequencies(self) -> NDArray[np.float32]:
        """In float32 and in Transformers' order of operations: a far position magnifies the last bit."""
        exponents = np.arange(0, self.dim, 2, dtype=np.float32) / self.dim
        plain = 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.bands is None:
            return (plain / self.slowdown).astype(np.float32)
        turns = self.bands.original_context / (2 * math.pi / plain)
        kept = np.clip((turns - self.bands.low) / (self.bands.high - self.bands.low), 0, 1)
        return np.asarray((1 - kept) * plain / self.slowdown + kept * plain, np.float32)


def read_rope(config: Settings, dim: int, context_length: int) -> Rope:
    """Older configs have `rope_theta` and `rope_scaling`; newer ones put both into `rope_parameters`."""
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    for key, value in rope.values.items():
        if isinstance(value, dict):
            rope.unsupported(key, "all layers must share their RoPE settings")
    config.allow_only("rope_interleaved", False)
    for settings in (config, rope):
        settings.allow_only("partial_rotary_factor", 1)
    kind_key = "rope_type" if "rope_type" in rope else "type"
    rope.allow_only(kind_key, "default", "linear", "llama3")

    kind = rope.text(kind_key, "default")
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    if kind == "default":
        return Rope(dim, theta)
    if kind == "linear":
        return Rope(dim, theta, rope.number("factor"))
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.invalid("high_freq_factor", f"above low_freq_factor ({low})")
    original = "original_max_position_embeddings"
    original_context = config.size(original, rope.size(original, context_length))
    return Rope(dim, theta, rope.number("factor"), Llama3Bands(low, high, original_context))
