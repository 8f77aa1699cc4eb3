"""The parser of one chat answer."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from einloom._text.answer_formats import HARMONY_CHANNELS, AnswerForm
from einloom._text.parsing.cursor import Parsing, SpecialToken, Symbols, TextCursor
from einloom._text.parsing.harmony import HarmonyReader
from einloom._text.parsing.marked import MarkedReader
from einloom._text.parsing.parts import AnswerParts
from einloom._text.parsing.regions import RegionReader
from einloom._text.tokenizer import Tokenizer

_splitters: WeakKeyDictionary[Tokenizer, Symbols] = WeakKeyDictionary()


class AnswerParser:
    """Takes text and special tokens in their order. `deltas` grows, and nothing in it is ever taken back."""

    def __init__(self, form: AnswerForm, tokenizer: Tokenizer) -> None:
        if (splitter := _splitters.get(tokenizer)) is None:
            splitter = _splitters[tokenizer] = Symbols(tokenizer._special_spellings.values())
        self._cursor, self.parts = TextCursor(splitter), AnswerParts(form.has_one_call)
        self.deltas = self.parts.deltas
        self._reading = _reading(self._cursor, form, self.parts)

    def push(self, text: str) -> None:
        self._cursor.symbols += text
        next(self._reading)

    def push_special(self, spelling: str) -> None:
        self._cursor.symbols.append(SpecialToken(spelling))
        next(self._reading)

    def end(self, is_whole: bool) -> None:
        """`is_whole` unless the answer was cut off, by its length or by a stop string."""
        self._cursor.has_ended, self._cursor.is_whole = True, is_whole
        next(self._reading, None)
        self.parts.end()


def _reading(cursor: TextCursor, form: AnswerForm, parts: AnswerParts) -> Parsing[None]:
    if form.response_template is not None:
        return RegionReader(cursor, form, form.response_template, parts).read()
    if form.reasoning == HARMONY_CHANNELS:
        return HarmonyReader(cursor, form, parts).read()
    return MarkedReader(cursor, form, parts).read()
