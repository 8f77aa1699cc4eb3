"""Reading a text that is still being written.

A reader is a generator that yields whenever it needs a character that has not come yet. So it is written as if the
whole text were there, and what it finds cannot depend on how the text was cut into pieces.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Container, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]


class MalformedError(ValueError):
    """The text at the cursor is not what the reader expects."""


class SpecialToken(str):
    """Its spelling, as one symbol. Ordinary characters that spell it are several symbols, and so never match it."""


class Symbols:
    """Splits markers into characters and special tokens."""

    def __init__(self, special_spellings: Collection[str] = ()) -> None:
        self._spellings = sorted(filter(None, special_spellings), key=len, reverse=True)
        self._markers: dict[str, tuple[str, ...]] = {}

    def of_marker(self, marker: str) -> tuple[str, ...]:
        if marker not in self._markers:
            self._markers[marker] = tuple(self.of_text(marker))
        return self._markers[marker]

    def of_text(self, text: str) -> list[str]:
        present = "|".join(re.escape(spelling) for spelling in self._spellings if spelling in text)
        symbols: list[str] = []
        for number, part in enumerate(re.split(f"({present})", text) if present else [text]):
            symbols += [SpecialToken(part)] if number % 2 else part
        return symbols


def shown(symbols: Sequence[str]) -> str:
    """As in an answer's text, which has no special tokens."""
    return "".join([symbol for symbol in symbols if type(symbol) is str])


class TextCursor:
    def __init__(self, splitter: Symbols) -> None:
        self.splitter = splitter
        self.symbols: list[str] = []
        self.at = 0  # a reader may set it back, to try another way
        self.has_ended = False
        self.is_whole = False  # the model itself ended the text

    def since(self, start: int) -> str:
        """With special tokens spelled out."""
        return "".join(self.symbols[start : self.at])

    def first_symbols(self, *markers: str) -> frozenset[str]:
        return frozenset(self.splitter.of_marker(marker)[0] for marker in markers if marker)

    def peek(self) -> Parsing[str]:
        """The next symbol, or "" at the end."""
        while self.at == len(self.symbols):
            if self.has_ended:
                return ""
            yield
        return self.symbols[self.at]

    def take(self, marker: str) -> Parsing[bool]:
        """Pass it, if it comes next."""
        start = self.at
        for symbol in self.splitter.of_marker(marker):
            if (yield from self.peek()) != symbol:
                self.at = start
                return False
            self.at += 1
        return True

    def take_any(self, *markers: str) -> Parsing[str]:
        """The first of them that comes next, or ""."""
        for marker in markers:
            if marker and (yield from self.take(marker)):
                return marker
        return ""

    def take_loosely(self, marker: str) -> Parsing[bool]:
        """With any whitespace, or none, before each of its tags and brackets, and in place of its own."""
        start = self.at
        for word in loose_words(marker):
            yield from self.skip_whitespace()
            if not (yield from self.take(word)):
                self.at = start
                return False
        return True

    def expect(self, marker: str) -> Parsing[None]:
        if not (yield from self.take_loosely(marker)):
            raise MalformedError(f"expected {marker!r}")

    def take_while(self, belongs: Callable[[str], object]) -> Parsing[str]:
        start = self.at
        while (symbol := (yield from self.peek())) and belongs(symbol):
            self.at += 1
        return self.since(start)

    def skip_whitespace(self) -> Parsing[str]:
        """Gives the symbol after it."""
        while (symbol := (yield from self.peek())).isspace():
            self.at += 1
        return symbol

    def advance_to(self, stops: Container[str], passed: Callable[[str], None] | None = None) -> Parsing[str]:
        """Up to the next of these symbols, which it gives; or "" at the end. `passed` gets the text as it comes."""
        symbols = self.symbols
        while True:
            start = at = self.at
            while at < len(symbols) and symbols[at] not in stops:
                at += 1
            self.at = at
            if passed and at > start:
                passed(shown(symbols[start:at]))
            if at < len(symbols):
                return symbols[at]
            if self.has_ended:
                return ""
            yield

    def advance_past(self, *markers: str, passed: Callable[[str], None] | None = None) -> Parsing[str]:
        """Past the next of these markers, which it gives; or "" at the end. `passed` gets the text before it."""
        stops = self.first_symbols(*markers)
        while symbol := (yield from self.advance_to(stops, passed)):
            if marker := (yield from self.take_any(*markers)):
                return marker
            self.at += 1
            if passed:
                passed(shown([symbol]))
        return ""

    def text_before(self, marker: str) -> Parsing[str]:
        """Passes the marker too."""
        start = self.at
        if not (yield from self.advance_past(marker)):
            raise MalformedError(f"expected {marker!r}")
        return self.since(start).removesuffix(marker)


@lru_cache(maxsize=256)
def loose_words(marker: str) -> Sequence[str]:
    """Its parts between whitespace, and between one tag or bracket and the next."""
    return re.sub(r"(?<=[>\]])(?=[<\[])", " ", marker).split()


def read_whole(text: str, reader: Callable[[TextCursor], Parsing[T]]) -> T:
    """Run a reader on a text that is all there, and of which it must leave nothing but whitespace."""
    cursor = TextCursor(Symbols())
    cursor.symbols += text
    cursor.has_ended = cursor.is_whole = True
    try:
        next(reader(cursor))
    except StopIteration as stop:
        value: T = stop.value
    if text[cursor.at :].strip():
        raise MalformedError("more text follows")
    return value
