"""Reading an answer that is content, but for the reasoning at its start and the calls that markers set off."""

from __future__ import annotations

from einloom._text.answer_formats import THINK, AnswerForm
from einloom._text.parsing.calls import CallReader
from einloom._text.parsing.cursor import Parsing, TextCursor, shown
from einloom._text.parsing.parts import AnswerParts


class MarkedReader:
    def __init__(self, cursor: TextCursor, form: AnswerForm, parts: AnswerParts) -> None:
        self._cursor, self._form, self._parts = cursor, form, parts
        # Many a model is tuned to think in these tags without a change to its template.
        reasoning = form.reasoning or THINK
        self._opener, self._closer = reasoning.opener.strip(), reasoning.closer
        self._content_opener, self._content_closer = reasoning.content_opener.strip(), reasoning.content_closer
        layouts = (form.calls, *form.calls.variants) if form.may_call else ()
        self._call_readers = [CallReader(cursor, layout, form.tools) for layout in layouts]

    def read(self) -> Parsing[None]:
        cursor, parts = self._cursor, self._parts
        anywhere = cursor.first_symbols(
            self._content_closer, *(reader.first_word for reader in self._call_readers if not reader.is_bare)
        )
        at_the_start = anywhere | cursor.first_symbols(
            self._opener, self._closer, self._content_opener, *(reader.first_word for reader in self._call_readers)
        )
        if self._form.in_reasoning:
            yield from cursor.take_loosely(self._opener)  # which some models repeat
            yield from self._reasoning()
        while (yield from cursor.advance_to(anywhere if parts.has_content else at_the_start, parts.add_content)):
            if not (yield from self._passes_marker()):
                start = yield from self._calls()
                parts.add_content(shown(cursor.symbols[start : cursor.at]))

    def _passes_marker(self) -> Parsing[bool]:
        """With the reasoning, if it opens that. Once the content has begun, such a marker is only spoken of."""
        early = () if self._parts.has_content else (self._opener, self._closer, self._content_opener)
        marker = yield from self._cursor.take_any(*early, self._content_closer)
        if marker == self._opener:
            yield from self._reasoning()
        elif marker:
            self._parts.pass_marker()
        return bool(marker)

    def _reasoning(self) -> Parsing[None]:
        yield from self._cursor.advance_past(self._closer, passed=self._parts.add_reasoning)
        self._parts.pass_marker()

    def _calls(self) -> Parsing[int]:
        """Gives the position from which what it has passed is content.

        It passes as much as any format could make sense of, so that no text is read again from each marker in it.
        """
        cursor = self._cursor
        start, furthest = cursor.at, cursor.at + 1
        for reader in self._call_readers:
            cursor.at = start
            if reader.is_bare and self._parts.has_content:
                continue
            try:
                calls = yield from reader.first()
            except ValueError:
                furthest = max(furthest, cursor.at)
                continue
            for call in calls:
                self._parts.add_call(call)
            return (yield from self._rest_of_list(reader))
        cursor.at = furthest
        return start

    def _rest_of_list(self, reader: CallReader) -> Parsing[int]:
        cursor = self._cursor
        if reader.is_unclosed:
            yield from cursor.take_loosely(";")  # which Llama puts between calls
        while reader.is_list:
            start = cursor.at
            try:
                call = yield from reader.following()
            except ValueError:
                return start
            if call is None:
                break
            self._parts.add_call(call)
        return cursor.at
