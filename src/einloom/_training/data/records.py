"""Which layout a record for supervised training has, and what it says."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from einloom._errors import DataError
from einloom._training.data.advice import unknown_layout
from einloom._training.data.conversations import (
    CHAT_FIELDS,
    ChatRecord,
    GivenMessages,
    chat_record,
    require_template,
    said,
    take_question,
    take_said,
    take_system,
    take_template_inputs,
    take_turns,
)
from einloom._training.data.fields import Fields
from einloom._training.data.quoting import option

_MESSAGES, _COMPLETION, _TEXT = ("messages",), ("prompt", "completion"), ("text",)
_SHAREGPT, _ALPACA = ("conversations",), ("instruction", "output")
# The first that a record has counts. Checkpoints depend on the order of the first three, and on their coming first.
_LAYOUTS = (_MESSAGES, _COMPLETION, _TEXT, _SHAREGPT, _ALPACA)
SUPERVISED_FIELDS = (*(field for layout in _LAYOUTS for field in layout), "input", "history", *CHAT_FIELDS)
_NEEDS = '"text", "prompt" and "completion", "messages", "conversations", or "instruction" and "output"'
_WAYS = {"a chat": _ALPACA, "plain text with an answer": _COMPLETION, "text alone": _TEXT, "messages": _MESSAGES}


class PromptAndAnswer(NamedTuple):
    prompt: str
    completion: str


Record: TypeAlias = str | PromptAndAnswer | ChatRecord


def take_record(fields: Fields, has_template: bool) -> Record:
    layout = _layout(fields)
    if layout == _TEXT:
        return fields.take_string("text")
    if layout == _COMPLETION and not any(map(fields.holds_messages, layout)):
        return PromptAndAnswer(fields.take_string("prompt"), fields.take_string("completion"))
    context: GivenMessages = []
    if layout == _COMPLETION:
        context, turns = take_said(fields, "prompt", "user"), take_said(fields, "completion", "assistant")
    elif layout == _ALPACA:
        require_template(has_template, fields, prompt="instruction", completion="output")
        turns, output = take_question(fields, "instruction"), fields.take_string("output")
        turns += [said("assistant", output)] if output.strip() else []  # as an empty completion, it is not learnt
    else:
        turns = take_turns(fields, layout[0])
    # Beside messages, "system" counts only if it is asked for, since checkpoints exist of runs that ignored it.
    if layout in (_SHAREGPT, _ALPACA) or "system" in fields.named:
        context = take_system(fields, context + turns) + context
    return chat_record(context + turns, len(context), *take_template_inputs(fields, layout == _SHAREGPT))


def way_to_use(key: str, fields: Fields) -> str:
    """For a key that was left over, though it would have counted in a record of another layout."""
    opens_layout = any(key == layout[0] and fields.has_all(layout) for layout in _LAYOUTS)
    is_beside_messages = key == "system" and fields.has_column("messages")
    return f"; to use it, give {option(key, key)}" if opens_layout or is_beside_messages else ""


def _layout(fields: Fields) -> tuple[str, ...]:
    named = [layout for layout in _LAYOUTS if fields.named.keys() & layout]
    present = [layout for layout in named or _LAYOUTS if fields.has_all(layout)]
    if not present:
        raise unknown_layout(fields, _NEEDS, _WAYS)
    filled = [layout for layout in present if any(map(fields.is_filled, layout))]
    # A table fills the columns that a row does not use with empty values.
    candidates = filled if filled and (fields.raw.has_cells or present[0] == _SHAREGPT) else present[:1]
    if candidates == [_SHAREGPT, _ALPACA]:
        raise DataError(
            f"a record with the columns {fields.columns} could be read in two ways; "
            "give only --column conversations=conversations, or only --column instruction=instruction"
        )
    return candidates[0]
