"""The values of a JSON text that arrives in pieces, one at a time, so that a large file is never held whole."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from einloom._errors import DataError
from einloom._formats.bounded_json import MAX_NESTING, loads

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_UP_TO_A_BRACKET = re.compile(rf'(?:{_STRING}|[^"\[\]{{}}]++)*+[\[\]{{}}]', re.DOTALL)
_SCALAR = re.compile(rf'{_STRING}|[^\s,\]"]++(?=[\s,\]"])|(?=[,\]])', re.DOTALL)
_SPACE = re.compile(r"[\s\ufeff]*")


def array_items(pieces: Iterator[str], origin: object, each: str) -> Iterator[tuple[int, Any]]:
    """Each item after the number of its line. `each` is what a line should hold instead."""
    scanner = _Scanner(pieces)
    try:
        scanner.skip("[")
        has_more = not scanner.skip("]")
        while has_more:
            yield scanner.value()
            has_more = scanner.skip(",")
            if not has_more and not scanner.skip("]"):
                raise ValueError("Expecting ',' delimiter")
        if scanner.next_character():
            raise ValueError("Extra data")
    except ValueError as error:
        line, problem = scanner.located(error)
        raise DataError(f"{origin}:{line}: not a valid JSON array ({problem}); put {each} on each line") from None


def successive_values(pieces: Iterator[str], origin: object) -> Iterator[tuple[int, Any]]:
    """Values that may each take many lines, as a formatter leaves them."""
    scanner = _Scanner(pieces)
    try:
        while scanner.next_character():
            yield scanner.value()
            scanner.skip(",")
    except ValueError as error:
        line, problem = scanner.located(error)
        start = f", in the value that starts on line {scanner.line}" if line != scanner.line else ""
        raise DataError(f"{origin}:{line}: not valid JSON ({problem}{start})") from None


class _Scanner:
    """Only finds where a value ends. The library parses it."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._text, self._position = pieces, "", 0
        self.line = 1

    def next_character(self) -> str:
        """After any spaces. Empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._move_to(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_on():
                return self._text[self._position : self._position + 1]

    def skip(self, sign: str) -> bool:
        if is_next := self.next_character() == sign:
            self._position += 1
        return is_next

    def value(self) -> tuple[int, Any]:
        """Raises ValueError."""
        self.next_character()
        while (end := self._end_of_value()) is None and self._read_on():
            pass
        found = self.line, loads(self._text[self._position : end])
        self._move_to(len(self._text) if end is None else end)
        return found

    def located(self, error: ValueError) -> tuple[int, object]:
        if isinstance(error, json.JSONDecodeError):
            return self.line + error.lineno - 1, error.msg
        return self.line, error

    def _end_of_value(self) -> int | None:
        """None if it may lie beyond what has been read."""
        if not self._text.startswith(("[", "{"), self._position):
            scalar = _SCALAR.match(self._text, self._position)
            return scalar.end() if scalar else None
        end, depth = self._position, 0
        while found := _UP_TO_A_BRACKET.match(self._text, end):
            end = found.end()
            depth += 1 if self._text[end - 1] in "[{" else -1
            if not 0 < depth <= MAX_NESTING:
                return end
        return None

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_on(self) -> bool:
        """Doubles what is left, so that scanning a long value again and again takes linear time."""
        held, added = [self._text[self._position :]], 0
        for piece in self._pieces:
            held.append(piece)
            added += len(piece)
            if added > len(held[0]):
                break
        self._text, self._position = "".join(held), 0
        return added > 0
