"""What OpenAI's chat completions and plain completions share: `n` choices, in chunks, and then the usage."""

from __future__ import annotations

from abc import abstractmethod
from typing import Annotated

from pydantic import Field

from einloom._server.api.bodies import BodyPart
from einloom._server.api.replies import WritingReply
from einloom._server.api.sampling import SamplingBody
from einloom._server.jobs import WritingOrder
from einloom._server.limits import MOST_SAMPLES
from einloom._server.wire import JsonObject, StreamEvent


class _StreamOptions(BodyPart):
    include_usage: bool | None = None


class ChoicesBody(SamplingBody):
    max_tokens: int | None = None
    n: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] = 1
    stream_options: _StreamOptions | None = None
    response_format: JsonObject | None = None

    @property
    def shows_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class ChoicesReply(WritingReply):
    """Of OpenAI's two kinds of completion."""

    def __init__(self, order: WritingOrder, id_prefix: str, kinds: tuple[str, str], shows_usage: bool) -> None:
        """`kinds` are what the whole and a chunk are called."""
        super().__init__(order, id_prefix)
        (self._whole_kind, self._chunk_kind), self._shows_usage = kinds, shows_usage

    def closing(self) -> list[StreamEvent]:
        return [self._chunk() | {"usage": self._usage()}, "[DONE]"] if self._shows_usage else ["[DONE]"]

    def whole(self) -> JsonObject:
        choices = [self._whole_choice(choice) for choice in range(len(self._begun))]
        return self._chunk(*choices) | {"object": self._whole_kind, "usage": self._usage()}

    @abstractmethod
    def _whole_choice(self, choice: int) -> JsonObject: ...

    def _chunk(self, *choices: JsonObject) -> JsonObject:
        chunk = {"id": self.id, "object": self._chunk_kind, "created": self.created, "model": self.order.model}
        return chunk | {"choices": choices} | ({"usage": None} if self._shows_usage else {})

    def _usage(self) -> JsonObject:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.written_tokens,
            "total_tokens": self.prompt_tokens + self.written_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
