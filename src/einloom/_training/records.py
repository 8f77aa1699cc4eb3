"""The records of a data file, checked, each with the place that it came from."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from einloom._errors import DataError
from einloom._formats.bounded_json import loads
from einloom._formats.text_file import read_text
from einloom._text.chat_template import Message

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


class Chat(NamedTuple):
    messages: list[Message]
    first_learned: int = 0  # earlier messages are only context, whoever wrote them


Record: TypeAlias = Text | PromptAndAnswer | Chat


def read_records(path: Path) -> Iterator[tuple[str, Record]]:
    """Each record after its `file:line`. A file of plain text is one record."""
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise DataError(f"{path} is a table; convert it to JSON Lines, each line an object with {_KINDS}")
    text = read_text(path)
    if suffix not in _RECORD_SUFFIXES and not _LOOKS_LIKE_RECORDS.match(text):
        yield str(path), Text(text, whole_file=True)
        return
    for line, value in (_array_items if re.match(r"\s*\[", text) else _lines)(text, path):
        try:
            yield f"{path}:{line}", _record(value)
        except DataError as error:
            raise DataError(f"{path}:{line}: {error}") from None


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


def _record(value: object) -> Record:
    fields = _fields(value, "a record")
    if "messages" in fields:
        return Chat(_messages(fields, "messages"))
    if "prompt" in fields and "completion" in fields:
        if isinstance(fields["prompt"], list):
            context = _messages(fields, "prompt")
            return Chat(context + _messages(fields, "completion"), len(context))
        return PromptAndAnswer(_string(fields, "prompt"), _string(fields, "completion"))
    if "text" in fields:
        return Text(_string(fields, "text"))
    raise DataError(f"a record needs {_KINDS}, but this one has {json.dumps(list(fields)):.80}")


def _string(fields: dict[str, Any], key: str) -> str:
    if not isinstance(value := fields[key], str):
        raise DataError(f'"{key}" must be a string, not {json.dumps(value):.40}')
    return value


def _messages(fields: dict[str, Any], key: str) -> list[Message]:
    if not isinstance(fields[key], list):
        raise DataError(f'"{key}" must be a list of messages, not {json.dumps(fields[key]):.40}')
    messages: list[Message] = []
    for number, value in enumerate(fields[key], 1):
        message = _fields(value, f"message {number}")
        role = message["role"] = str(message.get("role", "")).strip().lower()
        if role not in _ROLES:
            raise DataError(f'message {number} needs a "role" among {", ".join(_ROLES)}, not "{role:.40}"')
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise DataError(f'message {number} needs a string as its "content"')
        messages.append(message)
    return messages
