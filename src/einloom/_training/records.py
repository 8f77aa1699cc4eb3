"""The records of a data file, checked, each with the place that it came from."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from einloom._errors import DataError
from einloom._formats.json_records import fields_of, numbered_values, take_messages, take_string
from einloom._formats.text_file import read_text
from einloom._text.messages import Chat, Message, calls_of, read_chat, reasoning_of, text_of

_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".arrow")
_KINDS = '"text", "prompt" and "completion", or "messages"'
_LOOKS_LIKE_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')


class Text(NamedTuple):
    text: str
    whole_file: bool = False


class PromptAndAnswer(NamedTuple):
    prompt: str
    completion: str


class ChatRecord(NamedTuple):
    chat: Chat
    learnt: list[int]  # the indices of the messages to learn; the others are only context


Record: TypeAlias = Text | PromptAndAnswer | ChatRecord


def read_records(path: Path) -> Iterator[tuple[str, Record, list[str]]]:
    """Each record, between its `file:line` and its unused keys. A file of plain text is one record."""
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise DataError(f"{path} is a table; convert it to JSON Lines, each line an object with {_KINDS}")
    text = read_text(path)
    if suffix not in _RECORD_SUFFIXES and not _LOOKS_LIKE_RECORDS.match(text):
        yield str(path), Text(text, whole_file=True), []
        return
    # Not splitlines(), which also cuts at characters that JSON strings may hold.
    for line, value in numbered_values(text.split("\n"), path):
        try:
            fields = fields_of(value, "a record")
            record = _record(fields)
        except DataError as error:
            raise DataError(f"{path}:{line}: {error}") from None
        yield f"{path}:{line}", record, [key for key, unused in fields.items() if unused not in ("", [], {})]


def not_used(key: str) -> str:
    return f"the key {json.dumps(key):.60} is not used"


def _record(fields: dict[str, Any]) -> Record:
    """Takes the fields that it uses out of `fields`."""
    if "messages" in fields:
        return _chat(fields, take_messages(fields, "messages"), first_learnt=0)
    if "prompt" in fields and "completion" in fields:
        if isinstance(fields["prompt"], list):
            context = take_messages(fields, "prompt")
            return _chat(fields, context + take_messages(fields, "completion"), first_learnt=len(context))
        return PromptAndAnswer(take_string(fields, "prompt"), take_string(fields, "completion"))
    if "text" in fields:
        return Text(take_string(fields, "text"))
    raise DataError(f"a record needs {_KINDS}, but this one has {json.dumps(list(fields)):.80}")


def _chat(fields: dict[str, Any], messages: list[dict[str, Any]], first_learnt: int) -> ChatRecord:
    learnt = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            weight = message.pop("weight", 1)
            if weight not in (0, 1):
                raise DataError(f'message {index + 1} needs 0 or 1 as its "weight", not {json.dumps(weight):.40}')
            # An opening message has no prompt.
            if weight and index >= max(first_learnt, 1):
                learnt.append(index)
    chat = read_chat(messages, fields.pop("tools", None) or None, fields.pop("chat_template_kwargs", None), first=1)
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
