"""Which of the answer formats a chat template stands for."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from functools import lru_cache

from einloom._errors import CheckpointError, warn
from einloom._formats.file_names import TOKENIZER_CONFIG
from einloom._text.answer_formats import (
    CALL_FORMATS,
    FALLBACK,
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
from einloom._text.dialects import CALL_ID, CALLED, written_call
from einloom._text.messages import PROBE, Chat
from einloom._text.response_template import ResponseTemplate, read_response_template

_PROMPT_ENDING = 200  # characters, which hold any marker and the blanks after it
_TOKEN_OR_WORD = re.compile(r"<[^>]+>|[^<\s]+")


def answer_form(
    template: ChatTemplate, chat: Chat, prompt: str, tools: tuple[Tool, ...], choice: ToolChoice
) -> AnswerForm:
    """`prompt` is the chat's text. Only the first chat with tools costs renders."""
    ending = prompt[-_PROMPT_ENDING:].rstrip()
    reasoning = _reasoning_format(template.source_for(chat)) or _reasoning_at(ending)
    calls = HARMONY if reasoning is HARMONY_CHANNELS else HERMES
    if tools and calls is not HARMONY:
        calls = _call_format(template, json.dumps(chat.template_args))
    form = AnswerForm(calls, reasoning, tools=tools, choice=choice)
    # The checkpoint's own account does not cover calls in a format that einloom has asked for or enforces.
    if template.response_spec is not None and not (form.required_tools or template.role_for_tools(chat)):
        form = _with_response_template(form, template, prompt)
    if reasoning is None:
        return form
    is_open = ending.endswith(reasoning.opener.strip())
    is_closed = ending.endswith(reasoning.closer) and not reasoning.is_a_message
    return replace(form, in_reasoning=is_open, may_reason=not (is_open or is_closed))


def _with_response_template(form: AnswerForm, template: ChatTemplate, prompt: str) -> AnswerForm:
    response = _response_template(template)
    try:
        return replace(form, response_template=response, prefill=response.prefill(prompt)) if response else form
    except CheckpointError as error:
        _warn_of(error)
        return form


@lru_cache(maxsize=32)
def _response_template(template: ChatTemplate) -> ResponseTemplate | None:
    try:
        return read_response_template(template.response_spec)
    except CheckpointError as error:
        _warn_of(error)
        return None


def _warn_of(error: CheckpointError) -> None:
    warn(f"the response_template in {TOKENIZER_CONFIG} is not followed, since {error}")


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
    text = written_call(template, template_args)
    if PROBE not in text:
        # It has no place for a call, but may tell the model how to begin one.
        openings = ((calls, (calls.start + calls.opener).removesuffix("[").strip()) for calls in CALL_FORMATS)
        return next((calls for calls, opening in openings if opening and opening in text), FALLBACK)
    for tidied in (str, _without_whitespace):
        for calls in CALL_FORMATS:
            if any(tidied(sample) in tidied(text) for sample in _samples(calls)):
                return calls
    return FALLBACK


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
