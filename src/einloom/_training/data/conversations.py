"""Chats in the layouts that data sets have them in: OpenAI's messages, ShareGPT's turns and Alpaca's columns."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from einloom._errors import DataError
from einloom._formats.bounded_json import loads
from einloom._formats.json_records import checked_messages
from einloom._text.messages import Chat, Message, calls_of, read_chat, reasoning_of, text_of
from einloom._training.data.fields import Fields, plain_name
from einloom._training.data.quoting import brief, listed, option

GivenMessages: TypeAlias = list[dict[str, Any]]  # messages whose roles are checked, but nothing else yet

CHAT_FIELDS = ("system", "tools", "chat_template_kwargs")
PROMPT_FIELDS = ("prompt", "messages", "conversations", "instruction", "question")  # the first that is filled counts
_CALL = "function_call"
_ROLE_OF_SPEAKER = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "bard", "bing", _CALL), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function-response"), "tool"),
}


class ChatRecord(NamedTuple):
    chat: Chat
    learnt: list[int]  # the indices of the messages to learn; the others are only context


def said(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def take_turns(fields: Fields, field: str) -> GivenMessages:
    value = fields.take_nested(field)
    if fields.raw.has_cells and value == "":
        return []
    if isinstance(value, dict):
        value = _transposed(value) if value and all(isinstance(item, list) for item in value.values()) else [value]
    if not isinstance(value, list):
        raise DataError(f"{fields.title(field)} must be a list of messages, not {brief(value)}")
    return checked_messages([_in_openai_form(turn, number) for number, turn in enumerate(value, 1)])


def take_said(fields: Fields, field: str, role: str) -> GivenMessages:
    """Of a field that has messages, or the text of one."""
    return take_turns(fields, field) if fields.holds_messages(field) else [said(role, fields.take_string(field))]


def take_question(fields: Fields, field: str) -> GivenMessages:
    """Alpaca's `history`, and then this field with any `input` after an empty line."""
    history = fields.take_nested("history") or []
    if not isinstance(history, list) or not all(map(_is_two_strings, history)):
        raise DataError(f'{fields.title("history")} must be like [["question", "answer"]], not {brief(history)}')
    turns = [said(role, text) for pair in history for role, text in zip(("user", "assistant"), pair)]
    parts = fields.take_string(field), fields.take_string("input", default="")
    return [*turns, said("user", "\n\n".join(part for part in parts if part.strip()))]


def prompt_field_of(fields: Fields) -> str | None:
    """For a record whose answers are elsewhere, or still to be written."""
    named = [field for field in PROMPT_FIELDS if field in fields.named]
    present = [field for field in named or PROMPT_FIELDS if field in fields]
    if named and not present:
        fields.require_named(named)
        raise DataError(f"{fields.title(named[0])} is null, so the record has no prompt")
    return next(filter(fields.is_filled, present), present[0] if present else None)


def take_prompt(fields: Fields, field: str) -> GivenMessages:
    if field in ("messages", "conversations") or fields.holds_messages(field):
        return take_turns(fields, field)
    return take_question(fields, field)


def take_system(fields: Fields, turns: GivenMessages) -> GivenMessages:
    """What the `system` field puts before these turns."""
    system = fields.take_string("system", default="")
    if not system.strip():
        return []
    if not turns or turns[0]["role"] not in ("system", "developer"):
        return [said("system", system)]
    if turns[0].get("content") != system:
        raise DataError(f"a record has both {fields.title('system')} and another system message; keep one")
    return []


def take_template_inputs(fields: Fields, is_sharegpt: bool) -> tuple[Any, Any]:
    """The tools, and the template's other variables. ShareGPT lists bare functions, which templates do not expect."""
    tools = fields.take_nested("tools") or None
    if is_sharegpt and isinstance(tools, list):
        tools = [{"type": "function", "function": tool} if _is_bare_function(tool) else tool for tool in tools]
    return tools, fields.take_nested("chat_template_kwargs")


def require_template(has_template: bool, fields: Fields, **plain: str) -> None:
    """For columns that become a chat. `plain` has each under the field that would take its text as it is."""
    if not has_template:
        options = " ".join(option(field, fields.found.get(column, column)) for field, column in plain.items())
        raise DataError(
            f"this record is a chat, but the model has no chat template; give it one with --chat-template, "
            f"use an instruction-tuned model, or take the text as it is with {options}"
        )


def chat_record(turns: Sequence[Message], first_learnt: int, tools: object, template_args: object) -> ChatRecord:
    messages, learnt = [dict(turn) for turn in turns], []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            weight = message.pop("weight", 1)
            if not isinstance(weight, int | float) or weight not in (0, 1):
                raise DataError(f'message {index + 1} needs 0 or 1 as its "weight", not {brief(weight)}')
            # An opening message has no prompt.
            if weight and index >= max(first_learnt, 1):
                learnt.append(index)
    chat = read_chat(messages, tools, template_args, first=1)
    for index in learnt:
        _require_an_answer(messages[index], chat.messages[index], index + 1)
    return ChatRecord(replace(chat, tools=chat.tools or None), learnt)


def _require_an_answer(given: Message, message: Message, number: int) -> None:
    if "function_call" in message:
        raise DataError(f'message {number} has the old "function_call"; give it in "tool_calls"')
    if message.get("reasoning_content") and not reasoning_of(message):
        raise DataError(f"message {number} needs a string as its reasoning")
    if given.get("content") is None and not (text_of(message) or calls_of(message)):
        raise DataError(f'message {number} has neither "content" nor "tool_calls", so it would be learnt as silence')


def _is_bare_function(tool: object) -> bool:
    return isinstance(tool, dict) and "name" in tool and "function" not in tool and "type" not in tool


def _is_two_strings(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(item, str) for item in value)


def _transposed(lists: dict[str, list[Any]]) -> list[Any]:
    """Older versions of `datasets` store a list of messages as a list for each key."""
    if len(set(map(len, lists.values()))) > 1:
        raise DataError("the messages are given as a list for each key, but those differ in length")
    return [dict(zip(lists, values)) for values in zip(*lists.values())]


def _in_openai_form(turn: Any, number: int) -> Any:
    if isinstance(turn, str):  # as Parquet holds messages that differ in their keys
        with suppress(ValueError):
            turn = loads(turn)
    if not isinstance(turn, dict):
        raise DataError(f"message {number} must be a JSON object, not {brief(turn)}")
    present = [plain_name(key) for key, value in turn.items() if value is not None]
    renamed = {} if "role" in present else {"from": "role"}
    if "content" not in present and (renamed or len(present) == 2):
        renamed["value"] = "content"
    if len(set(present)) < len(present):
        raise DataError(f"message {number} has keys that differ only in letter case, among {listed(turn)}; keep one")
    message: dict[str, Any] = {}
    for key, value in turn.items():
        name = renamed.get(plain_name(key), plain_name(key))
        if value is not None:
            message[name] = value
    if any(plain_name(key) == "content" for key in turn):
        message.setdefault("content", None)  # null, which a missing one is not
    speaker = plain_name(message.get("role", ""))
    message["role"] = _ROLE_OF_SPEAKER.get(speaker, speaker)
    if speaker == _CALL:
        message["tool_calls"] = _calls(message.pop("content", None), number)
    return message


def _calls(value: object, number: int) -> list[Any]:
    if isinstance(value, str):
        with suppress(ValueError):
            value = loads(value)
    calls = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) for call in calls):
        example = '{"name": "tide", "arguments": {}}'
        raise DataError(f"message {number} is a {_CALL}, so it needs JSON like {example}, not {brief(value)}")
    return calls
