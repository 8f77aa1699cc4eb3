"""Values as models write them: JSON, and its looser relatives with bare keys or Python's spelling."""

from __future__ import annotations

import json
import re
import string
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from einloom._formats.bounded_json import MAX_NESTING, loads
from einloom._text.parsing.cursor import MalformedError, Parsing, TextCursor
from einloom._text.parsing.parts import ToolCall

T = TypeVar("T")

_BETWEEN_JSON_STRINGS = frozenset(string.ascii_letters + string.digits + string.whitespace + "{}[]:,+-.")
_IN_A_SCALAR = frozenset(string.ascii_letters + string.digits + "+-.")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_ESCAPE = re.compile(r'\\x([0-9a-fA-F]{2})|\\U([0-9a-fA-F]{8})|\\.|"', re.DOTALL)


def checked(value: T) -> T:
    """A call goes on as JSON in UTF-8, which has no NaN, no infinity and no lone surrogate."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def is_in_a_name(symbol: str) -> bool:
    return len(symbol) == 1 and not symbol.isspace() and symbol not in "<>{}[]()\"'=,"


def read_json_object(cursor: TextCursor) -> Parsing[dict[str, Any]]:
    """It gives up at the first symbol that JSON cannot have there, so that a broken call does not hide the next."""
    if (yield from cursor.skip_whitespace()) != "{":
        raise MalformedError("expected an object")
    start, depth = cursor.at, 0
    while depth or cursor.at == start:
        symbol = yield from cursor.peek()
        if symbol == '"':
            yield from _pass_string(cursor, symbol)
        elif symbol in _BETWEEN_JSON_STRINGS:
            depth += (symbol in "{[") - (symbol in "}]")
            cursor.at += 1
        else:
            raise MalformedError("expected JSON")
    value: dict[str, Any] = loads(cursor.since(start))
    return value


def _pass_string(cursor: TextCursor, quote: str) -> Parsing[None]:
    """Neither JSON nor Python lets it run over the end of a line."""
    cursor.at += 1
    while (symbol := (yield from cursor.advance_to((quote, "\\", "\n")))) == "\\":
        cursor.at += 1
        if (yield from cursor.peek()):
            cursor.at += 1
    if symbol != quote:
        raise MalformedError("a string does not end")
    cursor.at += 1


class LiteralReader:
    """Reads JSON, Python's literals, and a mixture. A key may be bare, and a string raw between two `delimiters`."""

    def __init__(self, cursor: TextCursor, delimiters: Sequence[Sequence[str]] = ()) -> None:
        self._cursor, self._delimiters = cursor, delimiters

    def value(self, depth: int = 0) -> Parsing[Any]:
        if depth > MAX_NESTING:
            raise MalformedError("it is nested too deeply")
        if (text := (yield from self._string())) is not None:
            return text
        if (yield from self._cursor.take("[")):
            return (yield from self._items("]", lambda: self.value(depth + 1)))
        if (yield from self._cursor.take("{")):
            return dict((yield from self._items("}", lambda: self._member(":", depth + 1))))
        scalar = yield from self._cursor.take_while(_IN_A_SCALAR.__contains__)
        return _PYTHON_CONSTANTS[scalar] if scalar in _PYTHON_CONSTANTS else json.loads(scalar)

    def python_calls(self) -> Parsing[list[ToolCall]]:
        """As in `[tide(port="Oban"), moon()]`, or one without the brackets."""
        if (yield from self._cursor.take_loosely("[")):
            return (yield from self._items("]", self._python_call))
        return [(yield from self._python_call())]

    def _python_call(self) -> Parsing[ToolCall]:
        yield from self._cursor.skip_whitespace()
        if not (name := (yield from self._cursor.take_while(is_in_a_name))):
            raise MalformedError("expected a name")
        yield from self._cursor.expect("(")
        arguments = yield from self._items(")", lambda: self._member("=", depth=1))
        return ToolCall(name=name, arguments=dict(arguments))

    def _items(self, closer: str, item: Callable[[], Parsing[T]]) -> Parsing[list[T]]:
        items: list[T] = []
        while not (yield from self._cursor.take_loosely(closer)):
            if items:
                yield from self._cursor.expect(",")
            items.append((yield from item()))
        return items

    def _member(self, separator: str, depth: int) -> Parsing[tuple[str, Any]]:
        key = yield from self._string()
        if key is None:
            key = yield from self._cursor.take_while(lambda symbol: symbol != separator and _is_in_a_key(symbol))
            if not (key := key.strip()):
                raise MalformedError("expected a key")
        yield from self._cursor.expect(separator)
        return key, (yield from self.value(depth))

    def _string(self) -> Parsing[str | None]:
        """None if something else comes next."""
        cursor = self._cursor
        quote = yield from cursor.skip_whitespace()
        for opener, closer in self._delimiters:
            if (yield from cursor.take(opener)):
                return (yield from cursor.text_before(closer))
        if quote not in ('"', "'"):
            return None
        start = cursor.at
        yield from _pass_string(cursor, quote)
        return str(json.loads('"' + _ESCAPE.sub(_in_json, cursor.since(start)[1:-1]) + '"', strict=False))


def _is_in_a_key(symbol: str) -> bool:
    return symbol == " " or is_in_a_name(symbol)


def _in_json(escape: re.Match[str]) -> str:
    """Python has a few escapes that JSON lacks."""
    if digits := escape[1] or escape[2]:
        with suppress(OverflowError):
            return json.dumps(chr(int(digits, 16)))[1:-1]
    return {"\\'": "'", '"': '\\"'}.get(escape[0], escape[0])
