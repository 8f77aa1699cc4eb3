"""/v1/messages, Anthropic's route."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import FailFast, Field

from einloom._engine.logprobs import ScoredToken
from einloom._server.api.blocks import AnswerBlock, BlocksReply
from einloom._server.api.bodies import BodyPart, Unimplemented, missing
from einloom._server.api.chats import AskedChat, ChatBody, ReasoningEffort
from einloom._server.api.message_forms import read_messages, read_tool, read_tool_choice
from einloom._server.api.sampling import schema_of, stop_strings
from einloom._server.catalogue import Catalogue, ServedLanguageModel
from einloom._server.jobs import WritingOrder
from einloom._server.limits import MOST_COUNTED_TOKENS
from einloom._server.refusals import RefusedError, unimplemented
from einloom._server.wire import JsonObject, StreamEvent

_REASONS = {"enabled": True, "adaptive": True, "disabled": False}
_SIGNATURE = "unsigned"  # clients expect one, and only ever send it back
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Thinking(BodyPart):
    type: str = "disabled"
    budget_tokens: Annotated[int, Field(ge=1)] | None = None


class _OutputConfig(BodyPart):
    effort: ReasoningEffort | None = None
    format: JsonObject | None = None
    task_budget: object = None


class _ContextEdit(BodyPart):
    type: str


class _ContextManagement(BodyPart):
    edits: Annotated[list[_ContextEdit], FailFast()] = Field(default_factory=list)


class _MessagesBody(ChatBody):
    UNIMPLEMENTED: ClassVar[Unimplemented] = {
        **ChatBody.UNIMPLEMENTED,
        **dict.fromkeys(["container", "compaction"], ()),
        "mcp_servers": ([],),
    }

    messages: Annotated[list[Any], Field(min_length=1)]
    max_tokens: int | None = None
    system: str | list[Any] = ""
    stop_sequences: list[Any] = Field(default_factory=list)
    tools: list[Any] = Field(default_factory=list)
    tool_choice: JsonObject = Field(default_factory=lambda: {"type": "auto"})
    thinking: _Thinking = Field(default_factory=_Thinking)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: JsonObject | None = None  # the older place of that format
    thread: JsonObject | None = None
    resumption: JsonObject = Field(default_factory=dict)
    context_management: _ContextManagement = Field(default_factory=_ContextManagement)


def read(given: JsonObject, catalogue: Catalogue) -> _MessageReply:
    body = _MessagesBody.read(given)
    if body.max_tokens is None:
        raise missing("max_tokens")
    return _reply(body, catalogue.language_model(body.model))


def count_tokens(given: JsonObject, catalogue: Catalogue) -> JsonObject:
    """Also of a chat that is too long, which is when a client most needs to know."""
    body = _MessagesBody.read(given)
    served = catalogue.language_model(body.model)
    longest = max(served.context_length, MOST_COUNTED_TOKENS)
    prompts = replace(served.generator.prompts, context_length=longest, limit_name="the limit on counting")
    unbounded = replace(served, generator=replace(served.generator, prompts=prompts))
    return {"input_tokens": _reply(body, unbounded).prompt_tokens}


def _reply(body: _MessagesBody, served: ServedLanguageModel) -> _MessageReply:
    _refuse_unimplemented(body)
    messages, begun_answer = read_messages(body.system, body.messages)
    chat = AskedChat(
        messages,
        [read_tool(tool, f"tools[{number}]") for number, tool in enumerate(body.tools)],
        read_tool_choice(body.tool_choice),
        has_one_call=body.tool_choice.get("disable_parallel_tool_use") is True,
        schema=schema_of(body.output_config.format or body.output_format, "output_config.format"),
        reasons=_REASONS[body.thinking.type],
        effort=body.output_config.effort,
        reasoning_budget=body.thinking.budget_tokens,
        begun_answer=begun_answer,
    )
    stop = stop_strings(body.stop_sequences, "stop_sequences") + stop_strings(body.stop)
    prompt, options = chat.encoded(body, served, max_tokens=body.max_tokens, stop=stop)
    return _MessageReply(WritingOrder(served.id, [prompt], options, is_stream=body.stream), "msg_")


def _refuse_unimplemented(body: _MessagesBody) -> None:
    if body.thread is not None:  # on this code, the client's tool runner goes on with whole conversations
        message = "einloom stores no thread; send the whole conversation each time"
        raise RefusedError(message, "thread", code="thread_unsupported_request")
    if body.thinking.type not in _REASONS:
        raise unimplemented("thinking.type", body.thinking.type)
    if body.resumption.get("token"):
        raise unimplemented("resumption.token")
    if body.output_config.task_budget is not None:
        raise unimplemented("output_config.task_budget")
    for edit in body.context_management.edits:
        if not edit.type.startswith("clear_thinking"):  # how much of that is kept is up to the template
            raise unimplemented("context_management.edits", edit.type)


class _MessageReply(BlocksReply):
    def whole(self) -> JsonObject:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.order.model}
        return message | {"content": list(map(_content, self.blocks)), **self._stop(), "usage": self._usage()}

    def closing(self) -> list[StreamEvent]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure(self, refusal: RefusedError) -> StreamEvent:
        return refusal.for_anthropic()

    def _begin(self) -> Iterator[StreamEvent]:
        yield {"type": "message_start", "message": self.whole()}

    def _opened(self, block: AnswerBlock) -> Iterator[StreamEvent]:
        emptied: JsonObject = {"input": {}} if block.call else {"signature": ""} if block.kind == "reasoning" else {}
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block) | emptied}

    def _extended(self, block: AnswerBlock, scores: list[ScoredToken]) -> StreamEvent:
        kind, key = _DELTAS[block.kind]
        return _delta(block, {"type": kind, key: block.pieces[-1]})

    def _closed(self, block: AnswerBlock) -> Iterator[StreamEvent]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def _stop(self) -> JsonObject:
        reason = self._stop_reason()
        sequence = self.end.stop_string if self.end and reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_reason(self) -> str | None:
        if self.end is None:
            return None
        if self.end.reason == "length" and not self.end.stop_string:
            return "model_context_window_exceeded" if self.end.fills_context else "max_tokens"
        if any(block.call for block in self.blocks):
            return "tool_use"
        return "stop_sequence" if self.end.stop_string else "end_turn"

    def _usage(self) -> JsonObject:
        """Here the input's tokens are those that were not in the cache."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": self.written_tokens,
        }


def _content(block: AnswerBlock) -> JsonObject:
    if block.call:
        return {"type": "tool_use", "id": block.call_id, "name": block.call["name"], "input": block.call["arguments"]}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _delta(block: AnswerBlock, delta: JsonObject) -> JsonObject:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
