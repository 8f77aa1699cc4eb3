"""Records as people and tables save them: JSON lines or one array, with keys in any letter case."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from einloom._errors import DataError
from einloom._formats.bounded_json import loads
from einloom._formats.json_stream import array_items

ROLES = ("system", "developer", "user", "assistant", "tool")


def numbered_values(lines: Iterable[str], origin: object, each: str = "one object") -> Iterator[tuple[int, Any]]:
    """Each value after the number of its line. `each` is what a line should hold."""
    remaining, is_first = iter(lines), True
    for number, line in enumerate(remaining, 1):
        line = line.removeprefix("\ufeff")  # files that were joined keep their marks
        if not line.strip():
            continue
        if is_first and line.lstrip().startswith("["):
            pieces = chain(["\n" * (number - 1) + line], ("\n" + later for later in remaining))
            yield from array_items(pieces, origin, each)
            return
        is_first = False
        try:
            value = loads(line)
        except ValueError as error:
            problem = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise DataError(f"{origin}:{number}: not valid JSON ({problem}); put {each} on each line") from None
        yield number, value


def fields_of(value: object, what: str) -> dict[str, Any]:
    """Keys in lower case. A null counts as absent, since table exports fill missing columns with it."""
    if not isinstance(value, dict):
        raise DataError(f"{what} must be a JSON object, not {json.dumps(value):.40}")
    present = [(key.strip().lower(), item) for key, item in value.items() if item is not None]
    if len(dict(present)) < len(present):
        raise DataError(f"{what} has keys that differ only in letter case, among {list(value)}; keep one")
    return dict(present)


def take_string(fields: dict[str, Any], key: str) -> str:
    if not isinstance(value := fields.pop(key), str):
        raise DataError(f'"{key}" must be a string, not {json.dumps(value):.40}')
    return value


def take_messages(fields: dict[str, Any], key: str) -> list[dict[str, Any]]:
    if not isinstance(listed := fields.pop(key), list):
        raise DataError(f'"{key}" must be a list of messages, not {json.dumps(listed):.40}')
    return checked_messages(listed)


def checked_messages(listed: list[Any]) -> list[dict[str, Any]]:
    messages = []
    for number, value in enumerate(listed, 1):
        message = fields_of(value, f"message {number}")
        role = message["role"] = str(message.get("role", "")).strip().lower()
        if role not in ROLES:
            raise DataError(f'message {number} needs a "role" among {", ".join(ROLES)}, not "{role:.40}"')
        if isinstance(message.get("content"), list):
            parts = message["content"]
            message["content"] = [
                fields_of(part, f"message {number}") if isinstance(part, dict) else part for part in parts
            ]
        elif any(key.strip().lower() == "content" for key in value):
            message.setdefault("content", None)  # null, which a missing one is not
        messages.append(message)
    return messages
