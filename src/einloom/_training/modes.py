"""How an architecture runs while it is trained: with dropout on its adapter, and recomputing its activations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from einloom import Tensor
from einloom._training.settings import RunSettings
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.dropout import LoraDropout

A = TypeVar("A", bound=Architecture)


def in_training(architecture: A, settings: RunSettings, keys: Tensor | None) -> A:
    """For use within a trace. `keys` are the `token_keys` along "seq"."""
    dropout = None if keys is None else LoraDropout(settings.lora_dropout, keys)
    return replace(architecture, dropout=dropout, recomputes=settings.recompute)


def token_keys(texts: Iterable[ArrayLike], settings: RunSettings, step: int | None) -> NDArray[np.uint32] | None:
    """For the ids of texts laid end to end, or None without dropout.

    A key follows from the step and from the text up to its token, so texts that start alike may share those tokens.
    """
    if step is None or not settings.lora_dropout:
        return None
    salt = _mixed(_mixed(np.array([settings.seed], np.uint64)) + np.uint64(step))
    keys = []
    for text in texts:
        ids = np.asarray(text).astype(np.uint64)
        placed = _mixed(ids + (np.arange(len(ids), dtype=np.uint64) << np.uint64(32)))
        keys.append(_mixed(placed.cumsum() + salt).astype(np.uint32))
    return np.concatenate(keys)


def _mixed(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
