"""From the states of a text's tokens to one vector, by sentence-transformers' rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from einloom._errors import NotFiniteError

Floats = NDArray[np.float32]

_SMALLEST_NORM = 1e-12
# From the states that are pooled, and the number of tokens before them.
_MODES: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.sum(0) / len(states),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, before: np.average(states, 0, np.arange(len(states), dtype=np.float32) + before + 1),
    "lasttoken": lambda states, _: states[-1],
}


def pool(states: Floats, lengths: NDArray[np.integer], modes: Sequence[str], skipped: int = 0) -> Floats:
    """`states` is [token, embed], for texts laid end to end. Each one's first `skipped` tokens are left out."""
    texts = [text[skipped:] for text in np.split(states, lengths.cumsum()[:-1])]
    with np.errstate(over="ignore", invalid="ignore"):
        return np.concatenate([[_MODES[mode](text, skipped) for text in texts] for mode in modes], axis=1)


def normalised(vectors: Floats) -> Floats:
    # The squares of large float32 numbers would overflow, and leave a vector of zeros.
    norms = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    units: Floats = (vectors / np.maximum(norms, _SMALLEST_NORM)).astype(np.float32)
    return units


def finite(values: Floats, what: str) -> Floats:
    if not np.isfinite(values).all():
        raise NotFiniteError(
            f"the model's {what} are not finite, so a text has no result; its weights or its adapter's "
            "hold NaN or infinity, or are so large that they overflow"
        )
    return values
