"""Rotary positions as a GGUF file's keys and tensors."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from einloom._formats.gguf import rope as stored
from einloom._formats.gguf.writer import Metadata
from einloom._storage.dtypes import FLOAT32, Array
from einloom.families._rope import RotaryPositions, YarnBands


class WrittenRope(NamedTuple):
    keys: Metadata
    tensors: dict[str, Array]


def written_rope(rope: RotaryPositions, loaded: tuple[str, ...], needs_divisors: bool) -> WrittenRope:
    """`loaded` are the tensors that llama.cpp takes for the architecture, which are preferred."""
    keys: Metadata = {"rope.dimension_count": rope.dim, "rope.freq_base": rope.theta}
    tensors, own_magnitude = {}, 1.0
    if isinstance(rope.bands, YarnBands):
        keys |= _yarn_keys(cast(float, rope.slowdown), rope.bands)
        own_magnitude = stored.yarn_growth(cast(float, rope.slowdown))
    elif rope.long is not None:
        keys |= {"rope.scaling.type": "longrope", stored.ORIGINAL_CONTEXT: rope.long.original_context}
        tensors = {stored.LONG_FACTORS: np.array(rope.long.slowdown, FLOAT32), stored.SHORT_FACTORS: _divisors(rope)}
    elif rope.bands is not None or isinstance(rope.slowdown, tuple):
        takes_two_sets = stored.DIVISORS not in loaded
        names = (stored.LONG_FACTORS, stored.SHORT_FACTORS) if takes_two_sets else (stored.DIVISORS,)
        tensors = dict.fromkeys(names, _divisors(rope))
    else:
        if rope.slowdown != 1:
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.slowdown}
        if rope.turning is not None or needs_divisors:
            turns = np.arange(rope.dim // 2) < (rope.dim if rope.turning is None else rope.turning)
            tensors = {stored.DIVISORS: np.where(turns, 1, stored.STILL).astype(FLOAT32)}
    if not math.isclose(rope.magnitude, own_magnitude):
        keys[stored.MAGNITUDE] = rope.magnitude / own_magnitude
    return WrittenRope(keys, tensors)


def turn_alike(first: RotaryPositions, second: RotaryPositions, context: int) -> bool:
    """In a context of any length up to this."""
    ends = [rope.long.original_context for rope in (first, second) if rope.long]
    lengths = {1, context, *(min(end + step, context) for end in ends for step in (0, 1))}
    pairs = [(first.for_context(length), second.for_context(length)) for length in lengths]
    return (
        first.dim == second.dim
        and math.isclose(first.magnitude, second.magnitude)
        and all(np.allclose(a.frequencies(), b.frequencies(), 1e-6, 2 / stored.STILL) for a, b in pairs)
    )


def _yarn_keys(factor: float, bands: YarnBands) -> Metadata:
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        stored.ORIGINAL_CONTEXT: bands.original_context,
        stored.BETA_FAST: bands.high,
        stored.BETA_SLOW: bands.low,
        stored.TRUNCATES: bands.rounds_ends,
    }


def _divisors(rope: RotaryPositions) -> Array:
    if rope.bands is None:
        return np.array(rope.slowdown, FLOAT32)
    return replace(rope, slowdown=1.0, bands=None).frequencies() / rope.frequencies()
