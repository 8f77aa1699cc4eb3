"""The records of a data file, checked, each with the place that it came from."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from einloom._errors import DataError
from einloom._formats.bounded_json import loads
from einloom._formats.text_file import read_text
from einloom._text.messages import Chat, Message, calls_of, read_chat, reasoning_of, text_of

_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".arrow")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_KINDS = '"text", "prompt" and "completion", or "messages"'
_LOOKS_LIKE_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')
_SPACE = re.compile(r"\s*")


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
    for line, value in (_array_items if re.match(r"\s*\[", text) else _lines)(text, path):
        try:
            fields = _fields(value, "a record")
            record = _record(fields)
        except DataError as error:
            raise DataError(f"{path}:{line}: {error}") from None
        yield f"{path}:{line}", record, [key for key, unused in fields.items() if unused not in ("", [], {})]


def not_used(key: str) -> str:
    return f"the key {json.dumps(key):.60} is not used"


def _lines(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    # Not splitlines(), which also cuts at characters that JSON strings may hold.
    for number, line in enumerate(text.split("\n"), 1):
        line = line.removeprefix("\ufeff")  # files that were joined keep their marks
        if line.strip():
            try:
                yield number, loads(line)
            except ValueError as error:
                problem = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise DataError(f"{path}:{number}: not valid JSON ({problem}); put one object on each line") from None


def _array_items(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    try:
        items = loads(text)
    except ValueError as error:
        line, problem = (error.lineno, error.msg) if isinstance(error, json.JSONDecodeError) else (1, error)
        raise DataError(f"{path}:{line}: not a valid JSON array ({problem}); put one object on each line") from None
    decoder, end, start, line = json.JSONDecoder(), text.index("["), 0, 1
    for item in items:
        previous, start = start, _after_space(text, end + 1)
        line += text.count("\n", previous, start)
        end = _after_space(text, decoder.raw_decode(text, start)[1])
        yield line, item


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _fields(value: object, what: str) -> dict[str, Any]:
    """Keys in lower case. A null counts as absent, since table exports fill missing columns with it."""
    if not isinstance(value, dict):
        raise DataError(f"{what} must be a JSON object, not {json.dumps(value):.40}")
    present = [(key.strip().lower(), item) for key, item in value.items() if item is not None]
    if len(dict(present)) < len(present):
        raise DataError(f"{what} has keys that differ only in letter case, among {list(value)}; keep one")
    return dict(present)


def _record(fields: dict[str, Any]) -> Record:
    """Takes the fields that it uses out of `fields`."""
    if "messages" in fields:
        return _chat(fields, _messages(fields, "messages"), first_learnt=0)
    if "prompt" in fields and "completion" in fields:
        if isinstance(fields["prompt"], list):
            context = _messages(fields, "prompt")
            return _chat(fields, context + _messages(fields, "completion"), first_learnt=len(context))
        return PromptAndAnswer(_string(fields, "prompt"), _string(fields, "completion"))
    if "text" in fields:
        return Text(_string(fields, "text"))
    raise DataError(f"a record needs {_KINDS}, but this one has {json.dumps(list(fields)):.80}")


def _string(fields: dict[str, Any], key: str) -> str:
    if not isinstance(value := fields.pop(key), str):
        raise DataError(f'"{key}" must be a string, not {json.dumps(value):.40}')
    return value


def _messages(fields: dict[str, Any], key: str) -> list[dict[str, Any]]:
    if not isinstance(listed := fields.pop(key), list):
        raise DataError(f'"{key}" must be a list of messages, not {json.dumps(listed):.40}')
    messages = []
    for number, value in enumerate(listed, 1):
        message = _fields(value, f"message {number}")
        role = message["role"] = str(message.get("role", "")).strip().lower()
        if role not in _ROLES:
            raise DataError(f'message {number} needs a "role" among {", ".join(_ROLES)}, not "{role:.40}"')
        if isinstance(message.get("content"), list):
            parts = message["content"]
            message["content"] = [
                _fields(part, f"message {number}") if isinstance(part, dict) else part for part in parts
            ]
        elif any(key.strip().lower() == "content" for key in value):
            message.setdefault("content", None)  # null, which a missing one is not
        messages.append(message)
    return messages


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
