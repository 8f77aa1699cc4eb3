"""Choosing the next token from the logits."""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._distributed.process_group import ProcessGroup
from einloom._engine.options import Options
from einloom._engine.stepper import NO_TOKEN, Prediction
from einloom._errors import NotFiniteError

# Enough halvings of the range of the logits to reach the resolution of float32.
_BISECTIONS = 32
# Beyond these, dividing by the temperature leaves float32, and the distribution has long stopped changing.
_COLDEST, _HOTTEST = 1e-30, 1e30
# A token whose score is this far below the best has a weight of zero in float32.
_REACH = 128


class Sampler:
    """The choices of one sequence. It has its own random stream, so that its batch mates do not matter."""

    def __init__(self, options: Options, processes: ProcessGroup) -> None:
        self._greedy = options.temperature == 0
        self._processes = processes
        if self._greedy:
            return
        seed = int.from_bytes(os.urandom(7)) if options.seed is None else int(options.seed)
        self._key = el.random.key(seed)
        # As tensors these are data, so new values compile nothing.
        self._temperature = _scalar(min(max(float(options.temperature), _COLDEST), _HOTTEST))
        self._top_k = None if options.top_k is None else _scalar(min(options.top_k, 2**31))
        self._top_p = None if options.top_p is None or options.top_p == 1 else _scalar(max(options.top_p, 1e-30))

    def pick(self, prediction: Prediction, row: int) -> int:
        if prediction.likeliest[row] == NO_TOKEN:
            raise NotFiniteError(
                f"the model's logits are not finite: {_flaw(prediction.rows[row])}, so no token can be chosen; "
                "its weights or its adapter hold NaN or infinity, or a value overflowed in them"
            )
        if self._greedy:
            return prediction.likeliest[row]
        logits = prediction.rows[row]  # every rank takes part in gathering them, and then the first decides for all
        own = self._draw(logits) if self._processes.leads else 0
        return self._processes.exchange("samples", own)[0]

    def _draw(self, logits: NDArray[np.float32]) -> int:
        token, self._key = _draw_compiled(logits, self._key, self._temperature, self._top_k, self._top_p)
        return int(token.item())


def _flaw(logits: NDArray[np.float32]) -> str:
    """Beside finite logits, -inf is no flaw: it rules a token out."""
    if count := np.isnan(logits).sum():
        return f"{count} of {logits.size} are NaN"
    if count := np.isposinf(logits).sum():
        return f"{count} of {logits.size} are +inf"
    return f"all {logits.size} are -inf"


def filtered_scores(logits: Tensor, temperature: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """Unnormalised log-probabilities over "vocab": the temperature applies first, then top-k, then top-p."""
    peak = logits.max("vocab")
    scores = (logits - peak) / temperature
    # A token that is masked with -inf or a huge number would leave a range that no bisection narrows down.
    within_reach = logits >= peak - _REACH * temperature
    levels = el.where(within_reach, logits, peak).min("vocab"), peak + 1
    if top_k is not None:
        scores = el.where(logits >= _cutoff(logits, levels, el.ones_like(logits), top_k), scores, -np.inf)
    if top_p is not None:
        weights = el.exp(scores)
        cutoff = _cutoff(logits, levels, weights, top_p * weights.sum("vocab"))
        scores = el.where(logits >= cutoff, scores, -np.inf)
    return scores


def _cutoff(logits: Tensor, levels: tuple[Tensor, Tensor], weights: Tensor, needed: Tensor) -> Tensor:
    """The highest level between the two `levels` such that the tokens at or above it weigh at least `needed`.

    Bisecting is a few vectorised passes over the vocabulary, which is far cheaper than sorting it.
    """
    low, high = levels
    for _ in range(_BISECTIONS):
        middle = (low + high) * 0.5
        enough = el.where(logits >= middle, weights, 0.0).sum("vocab") >= needed
        low, high = el.where(enough, middle, low), el.where(enough, high, middle)
    return low


def _draw(
    logits: Tensor, key: Tensor, temperature: Tensor, top_k: Tensor | None, top_p: Tensor | None
) -> tuple[Tensor, Tensor]:
    now, later = el.random.split(key)
    scores = filtered_scores(logits.named("vocab"), temperature, top_k, top_p)
    return el.random.categorical(now, scores, axis="vocab"), later


_draw_compiled = el.jit(_draw)


def _scalar(value: float) -> Tensor:
    return el.tensor(np.float32(value))
