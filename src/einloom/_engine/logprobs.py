"""The model's own log-probabilities. Each row is taken alone, so that its bits depend on nothing else."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom._engine.runner import Prediction
from einloom._engine.stepper import NO_TOKEN
from einloom._errors import NotFiniteError

# As a sum of the two, the peak would cost a likely token's logprob most of its digits.
_peak_and_log_mass = el.jit(lambda logits: (peak := logits.max(), el.log(el.exp(logits - peak).sum())))


class ScoredToken(NamedTuple):
    token: int
    logprob: float
    likeliest: dict[int, float]  # in its place


class RowLogprobs:
    def __init__(self, prediction: Prediction, row: int) -> None:
        require_finite(prediction, row)
        self._logits = prediction.row(row)
        self._peak, self._log_mass = (np.float32(value.item()) for value in _peak_and_log_mass(self._logits))

    def of(self, token: int) -> float:
        return float(self._logits[token] - self._peak - self._log_mass)

    def scored(self, token: int, alternatives: int) -> ScoredToken:
        return ScoredToken(token, self.of(token), self.likeliest(alternatives))

    def likeliest(self, count: int) -> dict[int, float]:
        """Best first. Among equals the lower id comes first."""
        count = min(count, self._logits.size)
        if not count:
            return {}
        cutoff = np.partition(self._logits, -count)[-count]
        candidates = np.flatnonzero(self._logits >= cutoff)
        best = candidates[np.argsort(-self._logits[candidates], kind="stable")[:count]]
        return {token: self.of(token) for token in best.tolist()}


def require_finite(prediction: Prediction, row: int) -> None:
    if prediction.likeliest[row] == NO_TOKEN:
        raise NotFiniteError(
            f"the model's logits are not finite: {_flaw(prediction.row(row))}, so no token can be chosen; "
            "its weights or its adapter hold NaN or infinity, or a value overflowed in them"
        )


def _flaw(logits: NDArray[np.float32]) -> str:
    """Beside finite logits, -inf is no flaw: it rules a token out."""
    if count := np.isnan(logits).sum():
        return f"{count} of {logits.size} are NaN"
    if count := np.isposinf(logits).sum():
        return f"{count} of {logits.size} are +inf"
    return f"all {logits.size} are -inf"
