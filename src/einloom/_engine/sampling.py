"""Choosing the next token from the logits."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._distributed.process_group import ProcessGroup
from einloom._engine.cache_size import MOST_SEQUENCES
from einloom._engine.grammar import Constraint
from einloom._engine.logprobs import require_finite
from einloom._engine.options import Options
from einloom._engine.penalties import Penalties
from einloom._engine.runner import Drawn, Prediction
from einloom._errors import NotFiniteError
from einloom._tensor.borrowing import adopt

# Enough halvings of the range of the logits to reach the resolution of float32.
_BISECTIONS = 32
# Beyond these, dividing by the temperature leaves float32, and the distribution has long stopped changing.
_COLDEST, _HOTTEST = 1e-30, 1e30
# A token whose score is this far below the best has a weight of zero in float32.
_REACH = 128


class UnsatisfiableError(NotFiniteError):
    """It is the options, and not the model, that leave no finite logit."""


class Filters(NamedTuple):
    """Each is None where it is not used."""

    top_k: Any
    top_p: Any
    log_min_p: Any


class Draws:
    """A sequence's random stream. Each token takes the next key, however its logits were reached."""

    def __init__(self, options: Options, sample: int = 0) -> None:
        """Of several samples under one seed, the first has that seed's key."""
        seed = int.from_bytes(os.urandom(7)) if options.seed is None else int(options.seed)
        if sample:
            seed = int.from_bytes(hashlib.sha256(f"{seed} {sample}".encode()).digest()[:7])
        self.key = np.int64(el.random.key(seed).item())
        # These are passed as data, so new values compile nothing.
        self.temperature = np.float32(min(max(float(options.temperature), _COLDEST), _HOTTEST))
        self.filters = Filters(
            None if options.top_k is None else np.float32(min(options.top_k, 2**31)),
            None if options.top_p is None or options.top_p == 1 else np.float32(max(options.top_p, 1e-30)),
            np.float32(math.log(options.min_p)) if options.min_p else None,
        )

    @property
    def is_filtered(self) -> bool:
        return any(each is not None for each in self.filters)

    def draw(self, logits: NDArray[np.float32]) -> int:
        if not self.is_filtered:
            return self._take(Draws.together([self], logits[None])[0])
        token, key = _draw_compiled(logits, self.key, self.temperature, *self.filters)
        return self._take(Drawn(self.key, int(token.item()), np.int64(key.item())))

    def draw_row(self, prediction: Prediction, row: int) -> int:
        ahead = prediction.drawn_ahead.get(row)
        return self._take(ahead) if ahead and ahead.key == self.key else self.draw(prediction.row(row))

    def _take(self, drawn: Drawn) -> int:
        self.key = drawn.next_key
        return drawn.token

    @staticmethod
    def together(streams: Sequence[Draws], logits: NDArray[np.float32]) -> list[Drawn]:
        """What each unfiltered stream would draw next from its row. One program serves any number, so they agree."""
        keys = adopt(np.array([stream.key for stream in streams]), "row")
        temperatures = adopt(np.array([stream.temperature for stream in streams]), "row")
        tokens, next_keys = _draw_rows(adopt(logits, ("row", "vocab")), keys, temperatures)
        return list(map(Drawn, keys.numpy(), tokens.numpy().tolist(), next_keys.numpy()))


class Sampler:
    """The choices of one sequence. They depend on its own logits alone."""

    def __init__(
        self,
        options: Options,
        prompt_ids: Sequence[int],
        processes: ProcessGroup,
        constraint: Constraint | None = None,
        sample: int = 0,
    ) -> None:
        self._processes, self.constraint = processes, constraint
        self._penalties = Penalties(options, prompt_ids) if Penalties.are_asked_for(options) else None
        self.draws = Draws(options, sample) if options.temperature else None

    @property
    def plain_draws(self) -> Draws | None:
        """Its stream, if that draws from the model's logits as they are."""
        return None if self._penalties or self.constraint else self.draws

    @staticmethod
    def draw_ahead(prediction: Prediction, samplers: Mapping[int, Sampler]) -> None:
        """For their next picks, at these rows. One call costs far less than one for each, and uses every core."""
        streams = ((row, sampler.plain_draws) for row, sampler in samplers.items())
        plain = {row: stream for row, stream in streams if stream and not stream.is_filtered}
        if len(plain) > 1:
            drawn = Draws.together(list(plain.values()), prediction.rows[list(plain)])
            prediction.drawn_ahead.update(zip(plain, drawn))

    def pick(self, prediction: Prediction, row: int) -> int:
        require_finite(prediction, row)
        if stream := self.plain_draws:
            return self._agreed(stream.draw_row(prediction, row))
        token = prediction.likeliest[row]
        if self.draws or self._penalties or (self.constraint and not self.constraint.allowed_prefix([token])):
            token = self._choose(self._adjusted(prediction.row(row)))
        if self._penalties:
            self._penalties.note(token)
        return token

    def _adjusted(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        logits = logits.copy()
        if self._penalties:
            self._penalties.apply(logits)
        if self.constraint:
            self.constraint.mask(logits)
        if not np.isfinite(peak := logits.max()):
            cause = "rule out every token" if peak < 0 else "make a logit overflow"
            raise UnsatisfiableError(f"logit_bias, the penalties and the grammar together {cause}; loosen one of them")
        return logits

    def _choose(self, logits: NDArray[np.float32]) -> int:
        if self.draws is None:
            return int(logits.argmax())
        return self._agreed(self.draws.draw(logits))

    def _agreed(self, token: int) -> int:
        """Without a seed, each rank has a key of its own."""
        return self._processes.exchange("samples", token)[0]


def filtered_scores(
    logits: Tensor, temperature: Tensor, top_k: Tensor | None, top_p: Tensor | None, log_min_p: Tensor | None = None
) -> Tensor:
    """Unnormalised log-probabilities over "vocab": the temperature applies first, then top-k, top-p and min-p."""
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
    if log_min_p is not None:
        scores = el.where(scores >= log_min_p, scores, -np.inf)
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


def draw_token(logits: Tensor, key: Tensor, temperature: Tensor, *filters: Tensor | None) -> tuple[Tensor, Tensor]:
    now, later = el.random.split(key)
    scores = filtered_scores(logits.named("vocab"), temperature, *filters)
    return el.random.categorical(now, scores, axis="vocab"), later


def _draw_unfiltered(logits: Tensor, key: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    return draw_token(logits, key, temperature, None, None)


_draw_compiled = el.jit(draw_token)
_draw_rows = el.jit(el.vmap(_draw_unfiltered), dynamic={"row": MOST_SEQUENCES})
