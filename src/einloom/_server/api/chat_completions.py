"""/v1/chat/completions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import Field

from einloom._engine.grammar.token_texts import TokenTexts
from einloom._formats.json_records import ROLES
from einloom._server.api.bodies import Unimplemented, malformed
from einloom._server.api.chats import AskedChat, ChatBody, ReasoningEffort
from einloom._server.api.choices import ChoicesBody, ChoicesReply
from einloom._server.api.logprobs import Alternatives, chat_entries, check_logprob_count
from einloom._server.api.sampling import schema_of
from einloom._server.api.tools import arguments_text, assistant_call, function_tool, new_call_id
from einloom._server.catalogue import Catalogue
from einloom._server.jobs import AnswerNews, WritingOrder
from einloom._server.refusals import RefusedError, unimplemented
from einloom._server.wire import JsonObject, StreamEvent
from einloom._text.parsing.parts import AnswerDelta


class _ChatCompletionBody(ChoicesBody, ChatBody):
    UNIMPLEMENTED: ClassVar[Unimplemented] = {
        **ChatBody.UNIMPLEMENTED,
        "audio": (),
        "modalities": (["text"],),
        "functions": ([],),
        "function_call": ("none",),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: Annotated[list[Any], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Any] = Field(default_factory=list)
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None


def read(given: JsonObject, catalogue: Catalogue) -> _ChatCompletionReply:
    body = _ChatCompletionBody.read(given)
    served = catalogue.language_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RefusedError("top_logprobs needs logprobs to be true", "top_logprobs")
    chat = AskedChat(
        [_message(message, f"messages[{number}]") for number, message in enumerate(body.messages)],
        [_tool(tool, f"tools[{number}]") for number, tool in enumerate(body.tools)],
        body.tool_choice,
        has_one_call=not body.parallel_tool_calls,
        schema=schema_of(body.response_format, "response_format"),
        effort=body.reasoning_effort,
    )
    longest = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    prompt, options = chat.encoded(
        body, served, max_tokens=longest, logprobs=body.top_logprobs if body.logprobs else None
    )
    order = WritingOrder(served.id, [prompt], options, body.n, is_stream=body.stream)
    check_logprob_count(order, served.context_length)
    texts = served.generator.grammars.token_texts() if body.logprobs else None
    return _ChatCompletionReply(order, body.shows_usage, texts)


def _message(message: object, param: str) -> JsonObject:
    """A template writes a role as it is, so any other could spell a special token. The engine checks the rest."""
    if not isinstance(message, dict):
        raise malformed(param, 'like {"role": "user", "content": "Hello"}', message)
    if message.get("role") not in ROLES:
        raise malformed(f"{param}.role", f"one of {', '.join(ROLES)}", message.get("role"))
    for key in ("audio", "function_call", "images", "prefix"):
        if message.get(key):
            raise unimplemented(f"{param}.{key}")
    return message


def _tool(tool: object, param: str) -> JsonObject:
    match tool:
        case {"type": str(kind)} if kind != "function":
            raise unimplemented(f"{param}.type", kind)
        case {"function": function}:
            return function_tool(function, f"{param}.function")
    raise malformed(param, 'like {"type": "function", "function": {"name": "tide", "parameters": {...}}}', tool)


@dataclass
class _ChatChoice:
    deltas: list[AnswerDelta] = field(default_factory=list)
    calls: list[JsonObject] = field(default_factory=list)
    logprobs: list[JsonObject] = field(default_factory=list)
    finish_reason: str | None = None


class _ChatCompletionReply(ChoicesReply):
    def __init__(self, order: WritingOrder, shows_usage: bool, texts: TokenTexts | None) -> None:
        """`texts` are given if logprobs are wanted."""
        super().__init__(order, "chatcmpl-", ("chat.completion", "chat.completion.chunk"), shows_usage)
        self._texts = texts
        self._choices: defaultdict[int, _ChatChoice] = defaultdict(_ChatChoice)

    def _events(self, news: AnswerNews, is_first: bool) -> Iterator[StreamEvent]:
        choice = self._choices[news.choice]
        if is_first:
            yield self._delta_chunk(news.choice, {"role": "assistant", "content": ""})

        delta, earlier_calls = _texts_of(news.deltas), len(choice.calls)
        choice.deltas += news.deltas
        for call in (each.tool_call for each in news.deltas if each.tool_call):
            choice.calls.append(assistant_call(new_call_id(), call["name"], arguments_text(call)))
        if calls := choice.calls[earlier_calls:]:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls, earlier_calls)]
        entries = chat_entries(news.scores[: news.new_tokens], self._texts) if self._texts else []
        choice.logprobs += entries
        if delta or entries:
            yield self._delta_chunk(news.choice, delta, logprobs=self._logprobs(entries))

        if news.end:
            choice.finish_reason = "tool_calls" if choice.calls and news.end.reason == "stop" else news.end.reason
            yield self._delta_chunk(news.choice, {}, finish_reason=choice.finish_reason)

    def _whole_choice(self, choice: int) -> JsonObject:
        gathered = self._choices[choice]
        message: JsonObject = {"role": "assistant", "content": None if gathered.calls else "", "refusal": None}
        message |= _texts_of(gathered.deltas) | ({"tool_calls": gathered.calls} if gathered.calls else {})
        logprobs = self._logprobs(gathered.logprobs)
        return {"index": choice, "message": message, "logprobs": logprobs, "finish_reason": gathered.finish_reason}

    def _delta_chunk(self, choice: int, delta: JsonObject, **more: object) -> JsonObject:
        return self._chunk({"index": choice, "delta": delta, "logprobs": None, "finish_reason": None, **more})

    def _logprobs(self, entries: list[JsonObject]) -> JsonObject | None:
        return {"content": entries, "refusal": None} if self._texts else None


def _texts_of(deltas: Sequence[AnswerDelta]) -> JsonObject:
    """OpenAI has no field for reasoning here, and clients look for it under either of these names."""
    content, reasoning = "".join(delta.content for delta in deltas), "".join(delta.reasoning for delta in deltas)
    texts = {"content": content, "reasoning_content": reasoning, "reasoning": reasoning}
    return {name: text for name, text in texts.items() if text}
