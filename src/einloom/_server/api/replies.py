"""A reply turns a job's news into a route's answer. It gathers the whole answer, and gives a stream's events."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from einloom._server.jobs import AnswerNews, JobOrder, ReadingOrder, WritingOrder
from einloom._server.refusals import RefusedError
from einloom._server.wire import JsonObject, StreamEvent

N = TypeVar("N")


class ApiReply(ABC, Generic[N]):
    order: JobOrder
    is_stream = False

    @abstractmethod
    def take(self, news: N) -> Iterator[StreamEvent]: ...

    def closing(self) -> list[StreamEvent]:
        return []

    @abstractmethod
    def whole(self) -> JsonObject: ...

    def failure(self, refusal: RefusedError) -> StreamEvent:
        return refusal.for_openai()


class WritingReply(ApiReply[AnswerNews]):
    """Counts the tokens. A prompt counts once, however many samples it has."""

    order: WritingOrder

    def __init__(self, order: WritingOrder, id_prefix: str) -> None:
        self.order, self.is_stream = order, order.is_stream
        self.id, self.created = new_id(id_prefix), int(time.time())
        self.prompt_tokens = sum(len(prompt.ids) for prompt in order.prompts)
        self.cached_tokens = self.written_tokens = self.reasoning_tokens = 0
        self._begun: set[int] = set()

    def take(self, news: AnswerNews) -> Iterator[StreamEvent]:
        is_first = news.choice not in self._begun
        self._begun.add(news.choice)
        if is_first and news.choice % self.order.samples == 0:
            self.cached_tokens += news.cached_tokens
        self.written_tokens += news.new_tokens
        if news.end:
            self.reasoning_tokens += news.end.reasoning_tokens
        return self._events(news, is_first)

    @abstractmethod
    def _events(self, news: AnswerNews, is_first: bool) -> Iterator[StreamEvent]: ...


class ReadingReply(ApiReply[NDArray[np.float32]]):
    """Of an encoder, which has no stream."""

    order: ReadingOrder

    def take(self, news: NDArray[np.float32]) -> Iterator[StreamEvent]:
        self._gather(news)
        return iter(())

    @abstractmethod
    def _gather(self, results: NDArray[np.float32]) -> None: ...

    def _usage(self) -> JsonObject:
        return {"prompt_tokens": self.order.tokens, "total_tokens": self.order.tokens}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
