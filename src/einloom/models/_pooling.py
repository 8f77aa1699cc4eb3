"""From the states of a text's tokens to one vector, by sentence-transformers' rules."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from einloom._errors import NotFiniteError
from einloom.models._sentence_settings import SentenceSettings

Floats = NDArray[np.float32]

_SMALLEST_NORM = 1e-12
_MODES: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.sum(0) / len(states),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1, dtype=np.float32)),
    "lasttoken": lambda states: states[-1],
}


def pooled_width(embed: int, settings: SentenceSettings) -> int:
    width = embed * len(settings.modes)
    return min(width, settings.kept_width or width)


def pool(states: Floats, lengths: NDArray[np.integer], settings: SentenceSettings) -> Floats:
    """`states` is [token, embed], for texts of these lengths laid end to end."""
    texts = np.split(states, lengths.cumsum()[:-1])
    with np.errstate(over="ignore", invalid="ignore"):
        vectors = np.concatenate([[_MODES[mode](text) for text in texts] for mode in settings.modes], axis=1)
    if not (np.isfinite(states).all() and np.isfinite(vectors).all()):
        raise NotFiniteError(
            "the model's hidden states are not finite, so a text has no vector; its weights or its adapter's "
            "hold NaN or infinity, or are so large that they overflow"
        )
    return (normalised(vectors) if settings.normalises else vectors)[:, : settings.kept_width]


def normalised(vectors: Floats) -> Floats:
    # The squares of large float32 numbers would overflow, and leave a vector of zeros.
    norms = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    units: Floats = (vectors / np.maximum(norms, _SMALLEST_NORM)).astype(np.float32)
    return units
