"""What callers ask of the engine: an answer, or the logprobs of a text."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from einloom._engine.adapters import StackableAdapter
from einloom._engine.answer import Answer, Completion
from einloom._engine.grammar import CallWatch, Constraint
from einloom._engine.logprobs import RowLogprobs, ScoredToken
from einloom._engine.reasoning_budget import ReasoningBudget
from einloom._engine.runner import Prediction
from einloom._engine.sampling import Sampler
from einloom._engine.sequences import Scheduled
from einloom._errors import Error

_PIECES_AHEAD = 16  # of its reader, at which a stream pauses


class Request(Scheduled, ABC):
    def __init__(self, tokens: list[int], first_wanted: int, adapter: StackableAdapter | None) -> None:
        super().__init__(tokens, first_wanted, adapter.scope if adapter else b"")
        self.adapter = adapter
        self.has_ended = False
        self.is_set_aside = False
        self.is_taking_rows = False  # so that a step which is cut short there is known to have spoilt it
        self._failure: Exception | None = None

    def fail(self, error: Exception) -> None:
        self._failure, self.has_ended = error, True

    def raise_failure(self) -> None:
        if self._failure is not None:
            try:
                raise self._failure
            finally:
                self._failure = None  # its traceback leads to this request, which must not lead back to it

    @property
    def is_paused(self) -> bool:
        return self.is_set_aside

    @abstractmethod
    def take_row(self, prediction: Prediction, row: int) -> bool:
        """Take the logits of the position `first_wanted`, and move that on. Says whether it wants more."""

    @abstractmethod
    def description(self) -> object:
        """All but the adapter that decides its steps, which ranks must agree on."""


class Scoring(Request):
    def __init__(self, ids: list[int], adapter: StackableAdapter | None) -> None:
        super().__init__(ids[:-1], 0, adapter)
        self._targets = ids[1:]
        self.logprobs: NDArray[np.float32] = np.empty(len(self._targets), np.float32)
        self.has_ended = not self._targets

    def take_row(self, prediction: Prediction, row: int) -> bool:
        self.logprobs[self.first_wanted] = RowLogprobs(prediction, row).of(self._targets[self.first_wanted])
        self.first_wanted += 1
        return self.first_wanted < len(self._targets)

    def description(self) -> object:
        return self.tokens, self._targets[-1:]


class Generation(Request):
    def __init__(
        self,
        answer: Answer,
        sampler: Sampler,
        adapter: StackableAdapter | None,
        call_watch: CallWatch | None = None,
        budget: ReasoningBudget | None = None,
        scores_prompt: bool = False,
    ) -> None:
        last = len(answer.prompt_ids) - 1
        super().__init__(list(answer.prompt_ids), 0 if scores_prompt else last, adapter)
        self.answer, self.sampler = answer, sampler
        self._call_watch, self._budget = call_watch, budget
        self.pieces: deque[str] = deque()  # of a stream's text, not yet read
        self.prompt_scores: list[ScoredToken] = []  # of each token after the first
        self.scores: list[ScoredToken] = []  # of the answer's tokens, and of the EOS after them
        self._finish_if_complete()
        self.has_ended = answer.finish_reason is not None and self.first_wanted == last

    @property
    def constraint(self) -> Constraint | None:
        return self.sampler.constraint

    @property
    def is_paused(self) -> bool:
        """Once it has lost its pages it waits for its reader, or it would compute them again for every token."""
        return self.is_set_aside or len(self.pieces) >= (_PIECES_AHEAD if self.pages else 1)

    @property
    def tokens_left(self) -> int:
        return self.answer.max_tokens - len(self.answer.tokens)

    def take_row(self, prediction: Prediction, row: int) -> bool:
        answer, last_of_prompt = self.answer, len(self.answer.prompt_ids) - 1
        self.first_wanted += 1
        if self.first_wanted <= last_of_prompt:
            token = self.tokens[self.first_wanted]
            self.prompt_scores.append(RowLogprobs(prediction, row).scored(token, answer.options.logprobs or 0))
            return self.first_wanted < last_of_prompt or answer.finish_reason is None

        dictated = self._budget.dictated(answer) if self._budget else None
        token = self.sampler.pick(prediction, row) if dictated is None else dictated
        self.tokens.append(token)
        if (alternatives := answer.options.logprobs) is not None:
            self.scores.append(RowLogprobs(prediction, row).scored(token, alternatives))
        if (piece := self._write(token)) and self.is_stream:
            self.pieces.append(piece)
        return answer.finish_reason is None

    def _write(self, token: int) -> str:
        """Gives the text that can now be shown."""
        answer, written = self.answer, len(self.answer.tokens)
        piece = answer.accept(token)
        if len(answer.tokens) == written:  # it was EOS
            return piece
        if constraint := self.constraint:
            constraint.accept(token)
            if answer.finish_reason != "stop":
                piece += self._finish_if_complete()
            if answer.stop_string and not constraint.conforms(answer.text):
                answer.finish_reason = "length"  # a stop string has cut it short
        elif self._call_watch and not answer.is_reasoning:
            self.sampler.constraint = self._call_watch.constraint_after(answer.tokens)
        return piece

    def forced_tokens(self) -> list[int]:
        """Those that its grammar all but dictates next. If that has failed, the next pick says so."""
        with suppress(Error):
            return self.constraint.forced() if self.constraint else []
        return []

    def allowed_of(self, drafts: list[int]) -> list[int]:
        with suppress(Error):
            return drafts[: self.constraint.allowed_prefix(drafts)] if drafts and self.constraint else drafts
        return []

    def _finish_if_complete(self) -> str:
        return self.answer.finish() if self.constraint and self.constraint.is_complete else ""

    def description(self) -> object:
        return self.answer.prompt_ids, self.answer.options

    def completion(self) -> Completion:
        completion = replace(self.answer.completion(), cached_tokens=self.reused or 0)
        if self.answer.options.logprobs is None:
            return completion
        scores = self.scores[: len(completion.tokens)]
        logprobs = np.array([score.logprob for score in scores], np.float32)
        return replace(completion, logprobs=logprobs, top_logprobs=[score.likeliest for score in scores])
