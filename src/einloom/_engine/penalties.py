"""What `logit_bias` and the three penalties do to a row of logits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from einloom._engine.options import Options


class Penalties:
    """The bias comes first. The repetition penalty counts the prompt too, and the other two only the answer."""

    def __init__(self, options: Options, prompt_ids: Sequence[int]) -> None:
        bias = options.logit_bias or {}
        self._biased, self._bias = np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)
        self._repetition = np.float32(options.repetition_penalty)
        self._presence, self._frequency = np.float32(options.presence_penalty), np.float32(options.frequency_penalty)
        self._in_prompt = np.unique(np.array(prompt_ids if self._repetition != 1 else [], np.int64))
        self._counts: Counter[int] = Counter()

    @staticmethod
    def are_asked_for(options: Options) -> bool:
        penalises = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        return bool(penalises or options.logit_bias)

    def note(self, token: int) -> None:
        self._counts[token] += 1

    def apply(self, logits: NDArray[np.float32]) -> None:
        written = np.fromiter(self._counts, np.int64, len(self._counts))
        counts = np.fromiter(self._counts.values(), np.float32, len(self._counts))
        with np.errstate(over="ignore"):
            logits[self._biased] += self._bias
            if self._repetition != 1:
                seen = np.concatenate([self._in_prompt, written])  # an id that is in both is assigned twice, alike
                before = logits[seen]
                logits[seen] = np.where(before > 0, before / self._repetition, before * self._repetition)
            logits[written] -= self._frequency * counts + self._presence
