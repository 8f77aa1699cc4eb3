"""Which of the answer formats a chat template stands for."""

from __future__ import annotations

import json
import re
from functools import lru_cache

from einloom._text.answer_formats import (
    CALL_FORMATS,
    HARMONY,
    HARMONY_CHANNELS,
    HERMES,
    REASONING_FORMATS,
    AnswerForm,
    BareKeyArguments,
    CallFormat,
    JsonArguments,
    ReasoningFormat,
    TaggedArguments,
    Tool,
    ToolChoice,
)
from einloom._text.chat_template import ChatTemplate
from einloom._text.dialects import CALL_ID, CALLED, PROBE, written_call
from einloom._text.messages import Chat

_PROMPT_ENDING = 200  # characters, which hold any marker and the blanks after it
_TOKEN_OR_WORD = re.compile(r"<[^>]+>|[^<\s]+")


def answer_form(
    template: ChatTemplate, chat: Chat, prompt: str, tools: tuple[Tool, ...], choice: ToolChoice
) -> AnswerForm:
    """`prompt` is the chat's text. Only the first chat with tools costs a render."""
    ending = prompt[-_PROMPT_ENDING:].rstrip()
    reasoning = _reasoning_format(template.source_for(chat)) or _reasoning_at(ending)
    calls = HARMONY if reasoning is HARMONY_CHANNELS else HERMES
    if tools and calls is not HARMONY:
        calls = _call_format(template, json.dumps(chat.template_args))
    if reasoning is None:
        return AnswerForm(calls, tools=tools, choice=choice)
    is_open = ending.endswith(reasoning.opener.strip())
    is_closed = ending.endswith(reasoning.closer) and not reasoning.is_a_message
    return AnswerForm(calls, reasoning, is_open, not (is_open or is_closed), tools, choice)


@lru_cache(maxsize=32)
def _reasoning_format(source: str) -> ReasoningFormat | None:
    for reasoning in REASONING_FORMATS:
        signs = [reasoning.closer]
        if reasoning.is_a_message:  # a template may put its header together from these
            signs = _TOKEN_OR_WORD.findall(reasoning.opener + reasoning.closer)
        if all(sign in source for sign in signs):
            return reasoning
    return None


def _reasoning_at(ending: str) -> ReasoningFormat | None:
    """For a template that puts even its markers together."""
    tagged = (reasoning for reasoning in REASONING_FORMATS if not reasoning.is_a_message)
    return next((each for each in tagged if ending.endswith((each.opener.strip(), each.closer))), None)


@lru_cache(maxsize=32)
def _call_format(template: ChatTemplate, template_args: str) -> CallFormat:
    """Hermes' if it is none of the others: no model writes that by chance, and a grammar can enforce it."""
    text = written_call(template, template_args)
    if PROBE not in text:
        # It has no place for a call, but may tell the model how to begin one.
        openings = ((calls, (calls.start + calls.opener).removesuffix("[").strip()) for calls in CALL_FORMATS)
        return next((calls for calls, opening in openings if opening and opening in text), HERMES)
    for tidied in (str, _without_whitespace):
        for calls in CALL_FORMATS:
            if any(tidied(sample) in tidied(text) for sample in _samples(calls)):
                return calls
    return HERMES


def _samples(calls: CallFormat) -> list[str]:
    """How the made-up call would begin in this format, up to the end of its arguments."""
    match calls.arguments:
        case JsonArguments():
            arguments = json.dumps({"key": PROBE})
        case TaggedArguments(before_key, after_key, after_value):
            arguments = f"{before_key}key{after_key}{PROBE}{after_value}"
        case BareKeyArguments(quote):
            arguments = f"{{key:{quote}{PROBE}{quote}}}"
    names = [CALLED, CALLED + calls.before_id + CALL_ID] if calls.before_id else [CALLED]
    return [calls.start + calls.before_arguments(name) + arguments for name in names]


def _without_whitespace(text: str) -> str:
    return "".join(text.split())
