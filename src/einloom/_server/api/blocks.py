"""What OpenAI's responses and Anthropic's messages share: an answer is a list of blocks."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from einloom._engine.logprobs import ScoredToken
from einloom._server.api.replies import WritingReply, new_id
from einloom._server.api.tools import arguments_text, new_call_id
from einloom._server.jobs import AnswerEnd, AnswerNews, WritingOrder
from einloom._server.wire import JsonObject, StreamEvent
from einloom._text.parsing.parts import ToolCall

_BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class AnswerBlock:
    """A run of reasoning or of text, or one call."""

    kind: _BlockKind
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    logprobs: list[JsonObject] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(""))
    call_id: str = field(default_factory=new_call_id)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksReply(WritingReply):
    """Each block is opened, extended and closed before the next."""

    def __init__(self, order: WritingOrder, id_prefix: str) -> None:
        super().__init__(order, id_prefix)
        self.blocks: list[AnswerBlock] = []
        self.end: AnswerEnd | None = None
        self._scores: list[ScoredToken] = []
        self._shown = 0  # how many of them have gone with a delta

    def _events(self, news: AnswerNews, is_first: bool) -> Iterator[StreamEvent]:
        if is_first:
            yield from self._begin()
        self._scores += news.scores
        for delta, end in zip(news.deltas, news.delta_ends):
            kind: _BlockKind = "call" if delta.tool_call else "reasoning" if delta.reasoning else "text"
            if kind == "call" or not self.blocks or self.blocks[-1].kind != kind:
                yield from self._next_block(AnswerBlock(kind, len(self.blocks), delta.tool_call))
            block, scores, self._shown = self.blocks[-1], self._scores[self._shown : end], end
            block.pieces.append(arguments_text(block.call) if block.call else delta.reasoning or delta.content)
            yield self._extended(block, scores)
        if news.end:
            if not self.blocks:  # clients take it that there is one
                yield from self._next_block(AnswerBlock("text", 0))
            self.end = news.end
            yield from self._closed(self.blocks[-1])

    def _next_block(self, block: AnswerBlock) -> Iterator[StreamEvent]:
        if self.blocks:
            yield from self._closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self._opened(block)

    @abstractmethod
    def _begin(self) -> Iterator[StreamEvent]: ...

    @abstractmethod
    def _opened(self, block: AnswerBlock) -> Iterator[StreamEvent]: ...

    @abstractmethod
    def _extended(self, block: AnswerBlock, scores: list[ScoredToken]) -> StreamEvent:
        """By its last piece. `scores` are of the tokens since the piece before, so a marker's may come first."""

    @abstractmethod
    def _closed(self, block: AnswerBlock) -> Iterator[StreamEvent]: ...
