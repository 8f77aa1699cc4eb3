"""A record's values under the names of our fields, whatever its columns are called."""

from __future__ import annotations

import ast
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from einloom._errors import ArgumentError, DataError
from einloom._formats.bounded_json import MAX_NESTING, loads
from einloom._training.data.quoting import brief, listed, option, quoted
from einloom._training.data.raw import RawRecord

FIELDS = (
    *("text", "prompt", "completion", "messages", "conversations", "system", "tools", "chat_template_kwargs"),
    *("instruction", "input", "output", "history", "question", "chosen", "rejected"),
    *("text_pair", "label", "anchor", "positive", "negative"),
)
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'].*?\b(role|from)["']\s*:""", re.IGNORECASE | re.DOTALL)
_MOST_BITS = 14_000  # of an integer; Python refuses to write much longer ones


def checked_columns(columns: object) -> dict[str, str]:
    if columns is None:
        return {}
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for pair in columns.items() for name in pair):
        raise ArgumentError(f'columns must be like {{"prompt": "Question"}}, not {columns!r:.80}')
    for field, column in columns.items():
        if plain_name(field) not in FIELDS:
            is_reversed = plain_name(column) in FIELDS
            advice = f"the field comes first, as in {option(plain_name(column), field)}; " if is_reversed else ""
            raise ArgumentError(f"there is no field called {quoted(field)}; {advice}the fields are {', '.join(FIELDS)}")
    by_field = {plain_name(field): column for field, column in columns.items()}
    if len(by_field) < len(columns):
        raise ArgumentError(f"a field is given two columns, among {listed(columns)}")
    return by_field


class Fields:
    """Each is taken once, and what is left at the end was not used. A null counts as absent, as tables fill with it."""

    def __init__(self, raw: RawRecord, columns: Mapping[str, str]) -> None:
        self.raw, self.named = raw, columns
        self.found = {field: key for field, name in columns.items() if (key := _key_for(name, raw.values)) is not None}
        self._values = {field: raw.values[key] for field, key in self.found.items()}
        self._values = {field: value for field, value in self._values.items() if not _is_null(value)}
        self._displaced: list[str] = []  # columns whose field the user has given to another one
        for key, value in raw.values.items():
            if key in self.found.values() or _is_null(value):
                continue
            name = plain_name(key)
            if name in columns:
                self._displaced.append(str(key))
            elif name in self._values:
                raise DataError(f"a record has keys that differ only in letter case, among {self.columns}; keep one")
            else:
                self._values[name] = value

    @property
    def columns(self) -> str:
        """For a message."""
        return listed(self.raw.values)

    def __contains__(self, field: str) -> bool:
        return field in self._values

    def has_column(self, field: str) -> bool:
        """Even if it is null in this record."""
        return field in self.named or any(plain_name(key) == field for key in self.raw.values)

    def is_filled(self, field: str) -> bool:
        return field in self._values and not _is_empty(self._values[field])

    def unused(self) -> list[str]:
        return [str(self.found.get(field, field)) for field in self._values if self.is_filled(field)] + self._displaced

    def peek(self, field: str) -> Any:
        return self._values.get(field)

    def take(self, field: str) -> Any:
        """With Python's lists and numbers in place of tuples and arrays. None if it is absent."""
        return _plain(self._values.pop(field, None))

    def take_string(self, field: str, default: str | None = None) -> str:
        value = self.take(field)
        if value is None and default is not None:
            return default
        if not isinstance(value, str):
            raise DataError(f"{self.title(field)} must be a string, not {brief(value)}")
        return value

    def take_nested(self, field: str) -> Any:
        """Of a field that is never plain text. Tables keep such a value as JSON, or as Python prints it."""
        value = self.take(field)
        if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
            return value
        try:
            return _parsed(value)
        except ValueError as error:
            raise DataError(f"{self.title(field)} is not valid JSON ({error}); write it with json.dumps") from None

    def holds_messages(self, field: str) -> bool:
        """Of a field that may also be plain text."""
        value = self._values.get(field)
        if isinstance(value, str):
            return self.raw.has_cells and bool(_LOOKS_LIKE_MESSAGES.match(value))
        return isinstance(_plain(value), list | dict)

    def title(self, field: str) -> str:
        return quoted(self.named.get(field, field))

    def has_all(self, fields: Iterable[str]) -> bool:
        return all(field in self for field in fields)

    def require_named(self, fields: Iterable[str]) -> None:
        """Those of these fields for which the user named a column must be there."""
        for field in fields:
            if field in self.named and field not in self.found:
                raise DataError(absent_column(field, self.named[field], self.columns))


def absent_column(field: str, name: str, columns: str) -> str:
    return f"there is no column for {option(field, name)}; the columns are {columns}"


def plain_name(key: object) -> str:
    return str(key).strip().lower()


def _key_for(name: str, values: Mapping[Any, Any]) -> Any:
    if name in values:
        return name
    keys: Sequence[Any] = [key for key in values if plain_name(key) == plain_name(name)]
    if len(keys) > 1:
        raise DataError(f"{quoted(name)} could be any of the columns {listed(keys)}; spell it as one of them")
    return keys[0] if keys else None


def _is_null(value: object) -> bool:
    """pandas has NaN for a missing value."""
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))


def _is_empty(value: object) -> bool:
    return not value if isinstance(value, str | list | tuple | dict) else getattr(value, "size", None) == 0


def _plain(value: Any, depth: int = 0) -> Any:
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise DataError(f"a value holds an integer of over {_MOST_BITS:,} bits; give it as a string")
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > MAX_NESTING:
        raise DataError(f"a value is nested over {MAX_NESTING} deep")
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    for method in ("tolist", "model_dump"):  # of arrays and their scalars, and of OpenAI's messages
        if hasattr(value, method) and not isinstance(value, type):
            return _plain(getattr(value, method)(), depth + 1)
    return value


def _parsed(text: str) -> Any:
    """Raises ValueError."""
    try:
        return loads(text)
    except ValueError:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("error")
            return _plain(ast.literal_eval(text.strip()))
        raise
