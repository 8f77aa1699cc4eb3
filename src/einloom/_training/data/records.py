"""Which layout a record for supervised training has, and what it says."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from einloom._training.data.advice import unknown_layout
from einloom._training.data.conversations import (
    CHAT_FIELDS,
    ChatRecord,
    GivenMessages,
    chat_record,
    said,
    take_question,
    take_system,
    take_template_inputs,
    take_turns,
)
from einloom._training.data.fields import Fields

_MESSAGES, _COMPLETION, _TEXT = ("messages",), ("prompt", "completion"), ("text",)
_SHAREGPT, _ALPACA = ("conversations",), ("instruction", "output")
# The first that a record has counts. Checkpoints depend on the order of the first three, and on their coming first.
_LAYOUTS = (_MESSAGES, _COMPLETION, _TEXT, _SHAREGPT, _ALPACA)
SUPERVISED_FIELDS = (*(field for layout in _LAYOUTS for field in layout), "input", "history", *CHAT_FIELDS)
_NEEDS = '"text", "prompt" and "completion", "messages", "conversations", or "instruction" and "output"'
_OPTIONS = "--column instruction={0} --column output={1} for a chat, or --column prompt={0} --column completion={1}"


class PromptAndAnswer(NamedTuple):
    prompt: str
    completion: str


Record: TypeAlias = str | PromptAndAnswer | ChatRecord


def take_record(fields: Fields, remarks: list[str], has_template: bool) -> Record:
    layout = _layout(fields, remarks)
    if layout == _TEXT:
        return fields.take_string("text")
    if layout == _COMPLETION and not fields.holds_messages("prompt"):
        return PromptAndAnswer(fields.take_string("prompt"), fields.take_string("completion"))
    context: GivenMessages = []
    if layout == _COMPLETION:
        context, turns = take_turns(fields, "prompt"), take_turns(fields, "completion")
    elif layout == _ALPACA:
        turns = [*take_question(fields, "instruction"), said("assistant", fields.take_string("output"))]
    else:
        turns = take_turns(fields, layout[0])
    if layout in (_SHAREGPT, _ALPACA) or "system" in fields.named:
        context = take_system(fields, context + turns) + context
    return chat_record(context + turns, len(context), *take_template_inputs(fields))


def _layout(fields: Fields, remarks: list[str]) -> tuple[str, ...]:
    named = [layout for layout in _LAYOUTS if fields.named.keys() & layout]
    present = [layout for layout in named or _LAYOUTS if fields.has_all(layout)]
    if not present:
        raise unknown_layout(fields, _NEEDS)
    return present[0]
