"""What one HTTP request has a model do. An order is plain data, from which every rank makes the same job."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from einloom._engine.answer import FinishReason
from einloom._engine.logprobs import ScoredToken
from einloom._engine.options import Options
from einloom._engine.requests import Generation
from einloom._records import record
from einloom._server.catalogue import Catalogue
from einloom._text.parsing.parts import AnswerDelta
from einloom._text.prompts import Prompt
from einloom._text.truncation import CutText
from einloom.models._whole_texts import VectorOptions


@record
class WritingOrder:
    model: str
    prompts: list[Prompt]
    options: Options
    samples: int = 1  # for each prompt
    scores_prompts: bool = False
    is_stream: bool = False

    def job(self, catalogue: Catalogue) -> WritingJob:
        return WritingJob(self, catalogue)


@record
class ReadingOrder:
    model: str
    texts: list[CutText]
    vectors: VectorOptions | None  # None for a reranker's scores

    @property
    def tokens(self) -> int:
        return sum(len(text.ids) for text in self.texts)

    def job(self, catalogue: Catalogue) -> ReadingJob:
        return ReadingJob(self, catalogue)


class AnswerEnd(NamedTuple):
    reason: FinishReason
    stop_string: str | None
    fills_context: bool
    reasoning_tokens: int


class AnswerNews(NamedTuple):
    """What a step has added to one answer. The first comes once its prompt has been read."""

    choice: int  # the prompt's number times the samples, plus the sample's
    deltas: list[AnswerDelta]
    delta_ends: list[int]  # in tokens of the whole answer
    new_tokens: int
    scores: list[ScoredToken]  # if logprobs are wanted: of those tokens, and then of an EOS
    prompt_scores: list[ScoredToken]
    cached_tokens: int
    end: AnswerEnd | None


class _Progress:
    """How much of an answer has been told."""

    def __init__(self, choice: int, request: Generation) -> None:
        self.choice, self.request = choice, request
        self._deltas = self._tokens = 0

    def news(self) -> AnswerNews | None:
        request, answer = self.request, self.request.answer
        request.raise_failure()
        request.pieces.clear()  # or it would pause. No answer waits for its client
        if len(answer.tokens) == self._tokens and not request.has_ended:
            return None
        end = None
        if answer.finish_reason:
            fills_context = len(answer.tokens) == answer.max_tokens < answer.options.max_tokens
            end = AnswerEnd(answer.finish_reason, answer.stop_string, fills_context, answer.reasoning_tokens)
        news = AnswerNews(
            self.choice,
            answer.deltas[self._deltas :],
            answer.delta_ends[self._deltas :],
            len(answer.tokens) - self._tokens,
            request.scores[self._tokens :],
            request.prompt_scores,
            request.reused or 0,
            end,
        )
        self._deltas, self._tokens = len(answer.deltas), len(answer.tokens)
        return news


class WritingJob:
    """Making it compiles its grammar and may raise. Its methods belong to the worker's thread."""

    def __init__(self, order: WritingOrder, catalogue: Catalogue) -> None:
        generator = catalogue.language_model(order.model).generator
        self.order, self.engine = order, generator.engine
        self._unsubmitted: deque[_Progress] = deque()
        self._running: list[_Progress] = []
        for prompt in order.prompts:
            for sample in range(order.samples):
                request = generator.begin_encoded(prompt, order.options, sample, order.scores_prompts)
                request.is_stream = order.is_stream
                self._unsubmitted.append(_Progress(len(self._unsubmitted), request))

    @property
    def has_ended(self) -> bool:
        return not (self._unsubmitted or self._running)

    @property
    def extras(self) -> int:
        """Its running answers beside the first."""
        return max(len(self._running) - 1, 0)

    @property
    def is_shut_out(self) -> bool:
        """Its first answer has been submitted, but the last step had no pages for it."""
        return bool(self._running) and not self._running[0].request.pages

    def submit_more(self, most_extras: int) -> int:
        """Gives how many extras it has added. It always has a first answer."""
        before = self.extras
        while self._unsubmitted and len(self._running) <= before + most_extras:
            self._running.append(self._unsubmitted.popleft())
            self.engine.submit(self._running[-1].request)
        return self.extras - before

    def set_extras_aside(self, are_set_aside: bool) -> None:
        """Before each step. It also takes up those that the engine set aside when they were submitted."""
        for place, progress in enumerate(self._running):
            progress.request.is_set_aside = are_set_aside and place > 0

    def news(self) -> list[AnswerNews]:
        """Since it was last asked. Raises if one of its answers has failed."""
        told = [news for progress in self._running if (news := progress.news())]
        self._running = [progress for progress in self._running if not progress.request.has_ended]
        return told

    def cancel(self) -> None:
        for progress in self._running:
            self.engine.cancel(progress.request)
        self._running, self._unsubmitted = [], deque()


class ReadingJob:
    def __init__(self, order: ReadingOrder, catalogue: Catalogue) -> None:
        self.order, self._model = order, catalogue.encoders[order.model].model
        self._packs = deque(self._model._packs(order.texts))

    @property
    def has_ended(self) -> bool:
        return not self._packs

    def next_results(self) -> NDArray[np.float32]:
        """A vector or a score for each text of one pack."""
        pack, options = self._packs.popleft(), self.order.vectors
        return self._model._score_pack(pack) if options is None else self._model._embed_pack(pack, options)


JobOrder = WritingOrder | ReadingOrder
ServerJob = WritingJob | ReadingJob
JobNews = AnswerNews | NDArray[np.float32]
