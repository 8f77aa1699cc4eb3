"""From the states of a text's tokens to one vector, by sentence-transformers' rules."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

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
    vectors = np.concatenate([[_MODES[mode](text) for text in texts] for mode in settings.modes], axis=1)
    if settings.normalises:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _SMALLEST_NORM)
    return vectors[:, : settings.kept_width]
