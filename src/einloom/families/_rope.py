"""Rotary position embeddings: their settings, and the angles that follow."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._formats.config import Settings

_ORIGINAL = "original_max_position_embeddings"


class Llama3Bands(NamedTuple):
    """Waves that turn fewer than `low` times within the original context are slowed in full, those that turn more
    than `high` times not at all, and those between in proportion.
    """

    low: float
    high: float
    original_context: int

    def kept(self, plain: NDArray[np.float32], theta: float) -> NDArray[np.float32]:
        turns = self.original_context / (2 * math.pi / plain)
        return np.asarray(np.clip((turns - self.low) / (self.high - self.low), 0, 1), np.float32)


class YarnBands(NamedTuple):
    """The same, but the proportion goes by a wave's number, between ends that may be rounded outwards."""

    low: float
    high: float
    original_context: int
    rounds_ends: bool

    def kept(self, plain: NDArray[np.float32], theta: float) -> NDArray[np.float32]:
        def wave_that_turns(times: float) -> float:
            return len(plain) * math.log(self.original_context / (2 * math.pi * times)) / math.log(theta)

        first, last = wave_that_turns(self.high), wave_that_turns(self.low)
        if self.rounds_ends:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(plain) - 1)
        slowed = (np.arange(len(plain), dtype=np.float32) - first) / (last - first or 0.001)
        return np.asarray(1 - np.clip(slowed, 0, 1), np.float32)


class LongFactors(NamedTuple):
    """LongRoPE's slowdown of each frequency, for a context that is longer than the original one."""

    slowdown: tuple[float, ...]
    original_context: int


@dataclass(frozen=True)
class RotaryPositions:
    dim: int
    theta: float
    slowdown: float | tuple[float, ...] = 1.0  # of all frequencies, or of each
    bands: Llama3Bands | YarnBands | None = None
    long: LongFactors | None = None
    magnitude: float = 1.0  # of the cosines and sines
    turning: int | None = None  # how many of the waves turn at all

    def for_context(self, tokens: int) -> RotaryPositions:
        """One choice for a whole run, since a switch within a text would change what its first tokens gave."""
        if self.long is None or tokens <= self.long.original_context:
            return self
        return replace(self, slowdown=self.long.slowdown)

    def cos_and_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        frequencies = el.tensor(self.frequencies(), names=("dim",))
        angles = positions.astype("float32").expand(dim=self.dim // 2) * frequencies
        cos, sin = el.cos(angles), el.sin(angles)
        return (cos, sin) if self.magnitude == 1 else (cos * self.magnitude, sin * self.magnitude)

    def frequencies(self) -> NDArray[np.float32]:
        """In float32 and in Transformers' order of operations: a far position magnifies the last bit."""
        exponents = np.arange(0, self.dim, 2, dtype=np.float32) / self.dim
        plain = np.reciprocal((self.theta ** exponents.astype(np.float64)).astype(np.float32))
        if self.turning is not None:
            plain[self.turning :] = 0
        slowdown = np.array(self.slowdown, np.float32)
        if self.bands is None:
            return (plain / slowdown).astype(np.float32)
        kept = self.bands.kept(plain, self.theta)
        return np.asarray((1 - kept) * plain / slowdown + kept * plain, np.float32)


def read_rope(
    config: Settings, dim: int, *, share: float | None = None, layer_type: str | None = None
) -> RotaryPositions:
    """The rotary positions of heads with `dim` features, from a config in any of Transformers' forms.

    With a `share`, only that part of a head turns, unless `partial_rotary_factor` gives another. Without, that option
    is refused. `layer_type` picks among settings for several kinds of layers.
    """
    rope = _rope_section(config, layer_type)
    kind_key = "rope_type" if "rope_type" in rope else "type"
    rope.allow_only(kind_key, "default", "linear", "llama3", "yarn", "longrope", "proportional")
    kind, theta = rope.text(kind_key, "default"), rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    holder = rope if "partial_rotary_factor" in rope else config
    if kind == "proportional":
        turning = int(holder.number("partial_rotary_factor", 1.0) * dim // 2)
        return RotaryPositions(dim, theta, rope.number("factor", 1.0), turning=turning)
    plain = RotaryPositions(_turning_features(holder, dim, share), theta)
    if kind == "default":
        return plain
    if kind == "linear":
        return replace(plain, slowdown=rope.number("factor"))
    context = config.size("max_position_embeddings")
    original = rope.size(_ORIGINAL, context)
    original = original if layer_type else config.size(_ORIGINAL, original)
    if kind == "llama3":
        return _with_llama3(plain, rope, original)
    factor = rope.number("factor", context / original)
    return (_with_yarn if kind == "yarn" else _with_long_rope)(plain, rope, factor, original)


def _rope_section(config: Settings, layer_type: str | None) -> Settings:
    """Older configs have `rope_theta` and `rope_scaling`; newer ones put both into `rope_parameters`."""
    config.allow_only("rope_interleaved", False)
    scaling, rope = config.section("rope_scaling"), config.section("rope_parameters")
    if layer_type is not None:
        if flat := [key for key, value in rope.values.items() if not isinstance(value, dict | None)]:
            rope.unsupported(flat[0], f"each kind of layer, such as {layer_type}, needs settings of its own")
        rope = rope.section(layer_type)
    if scaling.values:
        rope = scaling.with_defaults(**rope.values) if layer_type else scaling
    for key, value in rope.values.items():
        if isinstance(value, dict):
            rope.unsupported(key, "all layers must share their RoPE settings")
    return rope


def _turning_features(holder: Settings, dim: int, share: float | None) -> int:
    key = "partial_rotary_factor"
    if share is None:
        holder.allow_only(key, 1)
        return dim
    features = int(dim * holder.number(key, share))
    if features > dim or features % 2 or not features:
        holder.invalid(key, f"a share of the head's {dim} features that is an even number of them")
    return features


def _with_llama3(plain: RotaryPositions, rope: Settings, original: int) -> RotaryPositions:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.invalid("high_freq_factor", f"above low_freq_factor ({low})")
    return replace(plain, slowdown=rope.number("factor"), bands=Llama3Bands(low, high, original))


def _with_yarn(plain: RotaryPositions, rope: Settings, factor: float, original: int) -> RotaryPositions:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if plain.theta <= 1:
        rope.invalid("rope_theta", "above 1 for YaRN")
    rope.allow_only("llama_4_scaling_beta", 0)
    has_weights = rope.real("mscale", 0) and rope.real("mscale_all_dim", 0)
    usual = growth(rope.number("mscale")) / growth(rope.number("mscale_all_dim")) if has_weights else growth(1)
    bands = YarnBands(rope.number("beta_slow", 1), rope.number("beta_fast", 32), original, rope.flag("truncate", True))
    return replace(plain, slowdown=factor, bands=bands, magnitude=rope.number("attention_factor", usual))


def _with_long_rope(plain: RotaryPositions, rope: Settings, factor: float, original: int) -> RotaryPositions:
    def slowdown(key: str) -> tuple[float, ...]:
        if len(each := rope.reals(key)) != plain.dim // 2 or min(each) <= 0:
            rope.invalid(key, f"{plain.dim // 2} positive numbers")
        return tuple(each)

    short, long = slowdown("short_factor"), slowdown("long_factor")
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    for_long = None if long == short else LongFactors(long, original)
    return replace(plain, slowdown=short, long=for_long, magnitude=rope.number("attention_factor", usual))
