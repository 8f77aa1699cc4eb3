"""/v1/responses. Nothing is stored, so each request brings its whole conversation."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field

from einloom._engine.grammar.token_texts import TokenTexts
from einloom._engine.logprobs import ScoredToken
from einloom._server.api.blocks import AnswerBlock, BlocksReply
from einloom._server.api.bodies import BodyPart, Unimplemented
from einloom._server.api.chats import AskedChat, ChatBody, ReasoningEffort
from einloom._server.api.logprobs import Alternatives, chat_entries, spelling_of
from einloom._server.api.response_items import read_input, read_tool
from einloom._server.api.sampling import schema_of
from einloom._server.catalogue import Catalogue
from einloom._server.jobs import WritingOrder
from einloom._server.refusals import RefusedError, unimplemented
from einloom._server.wire import JsonObject, StreamEvent, is_writable

_INCLUDES_LOGPROBS = "message.output_text.logprobs"
_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class _Reasoning(BodyPart):
    effort: ReasoningEffort | None = None


class _TextSettings(BodyPart):
    format: JsonObject | None = None
    verbosity: str | None = None


class _ResponseBody(ChatBody):
    UNIMPLEMENTED: ClassVar[Unimplemented] = {
        **ChatBody.UNIMPLEMENTED,
        **dict.fromkeys(["previous_response_id", "conversation", "prompt", "messages"], ()),
        "background": (False,),
        "context_management": ([],),
    }

    input: str | list[Any] = Field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: list[Any] = Field(default_factory=list)
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    text: _TextSettings = Field(default_factory=_TextSettings)
    include: list[Any] = Field(default_factory=list)
    top_logprobs: Alternatives = 0
    metadata: JsonObject = Field(default_factory=dict)


def read(given: JsonObject, catalogue: Catalogue) -> _ResponseReply:
    body = _ResponseBody.read(given)
    served = catalogue.language_model(body.model)
    if body.text.verbosity not in (None, "medium"):
        raise unimplemented("text.verbosity")
    chat = AskedChat(
        read_input(body.instructions, body.input),
        [read_tool(tool, f"tools[{number}]") for number, tool in enumerate(body.tools)],
        body.tool_choice,
        has_one_call=not body.parallel_tool_calls,
        schema=schema_of(body.text.format, "text.format"),
        effort=body.reasoning.effort,
    )
    wants_logprobs = bool(body.top_logprobs) or _INCLUDES_LOGPROBS in body.include
    alternatives = body.top_logprobs if wants_logprobs else None
    prompt, options = chat.encoded(body, served, max_tokens=body.max_output_tokens, logprobs=alternatives)
    texts = served.generator.grammars.token_texts() if wants_logprobs else None
    return _ResponseReply(WritingOrder(served.id, [prompt], options, is_stream=body.stream), body, texts)


class _ResponseReply(BlocksReply):
    def __init__(self, order: WritingOrder, body: _ResponseBody, texts: TokenTexts | None) -> None:
        super().__init__(order, "resp_")
        self._texts, self._numbers = texts, itertools.count()
        self._settings = {
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": None,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "store": False,
            "temperature": order.options.temperature,
            "text": {"format": body.text.format or {"type": "text"}},
            "tool_choice": body.tool_choice,
            "tools": body.tools,
            "top_p": order.options.top_p or 1.0,
            "truncation": "disabled",
        }
        for name, value in self._settings.items():
            if not is_writable(value):
                raise RefusedError(f"{name} holds a number that is not finite, which a response cannot repeat", name)

    def whole(self) -> JsonObject:
        status = self._status()
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.order.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(map(self._item, self.blocks)),
            "usage": self._usage() if self.end else None,
            **self._settings,
        }

    def closing(self) -> list[StreamEvent]:
        return [self._event(f"response.{self._status()}", response=self.whole())]

    def failure(self, refusal: RefusedError) -> StreamEvent:
        """The client raises only if it finds the error in its usual form too."""
        details = {"code": refusal.code, "message": refusal.message, "param": refusal.param}
        return self._event("error", **details, **refusal.for_openai())

    def _begin(self) -> Iterator[StreamEvent]:
        yield self._event("response.created", response=self.whole())
        yield self._event("response.in_progress", response=self.whole())

    def _opened(self, block: AnswerBlock) -> Iterator[StreamEvent]:
        item = self._item(block) | {"status": "in_progress"}
        if not block.call:
            item["content"] = []
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._event("response.content_part.added", **_place(block), part=_part(block))

    def _extended(self, block: AnswerBlock, scores: list[ScoredToken]) -> StreamEvent:
        piece, entries = block.pieces[-1], []
        if self._texts and block.kind == "text":
            entries = chat_entries(spelling_of(piece, scores, self._texts), self._texts)
            block.logprobs += entries
        return self._event(f"{_EVENTS[block.kind]}.delta", **_place(block), delta=piece, **_if_text(block, entries))

    def _closed(self, block: AnswerBlock) -> Iterator[StreamEvent]:
        done = f"{_EVENTS[block.kind]}.done"
        if block.call:
            yield self._event(done, **_place(block), name=block.call["name"], arguments=block.text)
        else:
            yield self._event(done, **_place(block), text=block.text, **_if_text(block, block.logprobs))
            yield self._event("response.content_part.done", **_place(block), part=_part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=self._item(block))

    def _event(self, kind: str, **fields: object) -> JsonObject:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _status(self) -> str:
        if self.end is None:
            return "in_progress"
        return "incomplete" if self.end.reason == "length" else "completed"

    def _item(self, block: AnswerBlock) -> JsonObject:
        is_cut = self._status() == "incomplete" and block is self.blocks[-1] and not block.call
        item = {"id": _item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.call:
            call = {"call_id": block.call_id, "name": block.call["name"], "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}

    def _usage(self) -> JsonObject:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.written_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.written_tokens,
        }


def _item_id(block: AnswerBlock) -> str:
    return _ID_PREFIXES[block.kind] + block.id


def _place(block: AnswerBlock) -> JsonObject:
    place: JsonObject = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.call else place | {"content_index": 0}


def _part(block: AnswerBlock) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": list(block.logprobs)}


def _if_text(block: AnswerBlock, logprobs: list[JsonObject]) -> JsonObject:
    return {"logprobs": logprobs} if block.kind == "text" else {}
