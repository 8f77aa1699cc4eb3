"""Reading an answer as a checkpoint's response template says.

Literal delimiters are matched as the text comes. A pattern may run only in the sandbox, which is too slow to ask at
each token. So from where one could begin to match, the reader waits for the end, and then asks once for each pattern.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from einloom._errors import CheckpointError, warn
from einloom._text.answer_formats import AnswerForm
from einloom._text.messages import REASONING_KEYS
from einloom._text.parsing.cursor import Parsing, SpecialToken, TextCursor, shown
from einloom._text.parsing.parts import AnswerParts
from einloom._text.parsing.region_values import calls_in
from einloom._text.response_template import Delimiter, ResponseField, ResponseTemplate, run_pattern

_CONTENT, _CALLS = "content", "tool_calls"


class _Found(NamedTuple):
    start: int
    end: int
    captures: Mapping[str, str]
    opens: ResponseField | None = None


class _Watched(NamedTuple):
    delimiter: Delimiter
    opens: ResponseField | None


class RegionReader:
    def __init__(self, cursor: TextCursor, form: AnswerForm, template: ResponseTemplate, parts: AnswerParts) -> None:
        self._cursor, self._form, self._parts = cursor, form, parts
        self._outer = next((field for field in template.fields if field.opener is None), None)
        by_name = sorted(template.fields, key=lambda field: field.name)  # which settles a tie
        self._openers = [_Watched(field.opener, field) for field in by_name if field.opener]
        self._matches: dict[str, dict[int, _Found]] = {}  # by the pattern and the position
        self._has_region = False
        cursor.symbols += cursor.splitter.of_text(form.prefill)
        self._own_start = len(cursor.symbols)  # what comes before only says which region is open

    def read(self) -> Parsing[None]:
        cursor = self._cursor
        while (yield from cursor.peek()):
            start = cursor.at
            found = yield from self._region(self._outer, _Found(start, start, {}), self._openers)
            if found and found.opens:
                self._has_region = True
                yield from self._region(found.opens, found, [])
            if cursor.at == start:  # delimiters that match no text at all
                cursor.at += 1
                self._parts.add_content(shown(cursor.symbols[max(start, self._own_start) : cursor.at]))
        if not (self._outer or self._has_region):
            self._parts.add_content(shown(cursor.symbols[self._own_start :]))

    def _region(self, field: ResponseField | None, opening: _Found, others: list[_Watched]) -> Parsing[_Found | None]:
        """Past its closer or one of the `others`, which it gives; or None at the end."""
        parts, name = self._parts, field.name if field else ""
        passed = parts.add_content if name == _CONTENT else parts.add_reasoning if name in REASONING_KEYS else None
        closers = [_Watched(field.closer, None)] if field and field.closer else []
        found = yield from self._advance_past([*others, *closers], passed)
        if field and passed and found:
            passed(field.join if field.join.isspace() else "")
        if field and name == _CALLS and self._cursor.at > self._own_start:
            self._calls(field, opening, found)
        elif found:
            parts.pass_marker()
        return found

    def _calls(self, field: ResponseField, opening: _Found, closing: _Found | None) -> None:
        cursor = self._cursor
        body = "".join(cursor.symbols[opening.end : closing.start if closing else cursor.at])
        captures = {**opening.captures, **(closing.captures if closing else {})}
        # Tags and lines that were cut off would still parse, but with arguments missing.
        is_cut_off = not (closing or cursor.is_whole or field.parser in ("json", "python-call-list"))
        calls = []
        if self._form.may_call and not is_cut_off:
            try:
                calls = calls_in(body, field, captures, self._form.tools)
            except CheckpointError as error:
                _warn_of(error)
            except ValueError:
                pass
        for call in calls:
            self._parts.add_call(call)
        if not calls:
            end = closing.start if closing and closing.opens else cursor.at
            self._parts.add_content(shown(cursor.symbols[max(opening.start, self._own_start) : end]))

    def _advance_past(
        self, watched: Sequence[_Watched], passed: Callable[[str], None] | None
    ) -> Parsing[_Found | None]:
        """The longest of the delimiters that match first."""
        cursor = self._cursor
        texts = [text for each in watched for text in each.delimiter.texts]
        stops = cursor.first_symbols(*texts)
        while True:
            is_in_prompt = cursor.at < self._own_start
            symbol = yield from cursor.peek() if is_in_prompt or "" in texts else cursor.advance_to(stops, passed)
            if not symbol:
                return None
            start, candidates = cursor.at, []
            for delimiter, opens in watched:
                if found := (yield from self._match(delimiter)):
                    candidates.append(found._replace(opens=opens))
                cursor.at = start
            if candidates:
                longest = max(candidates, key=lambda found: found.end)
                cursor.at = longest.end
                return longest
            cursor.at += 1
            if passed and not is_in_prompt:
                passed(shown([symbol]))

    def _match(self, delimiter: Delimiter) -> Parsing[_Found | None]:
        cursor, start = self._cursor, self._cursor.at
        if "" not in delimiter.texts and not (yield from cursor.take_any(*delimiter.texts)):
            return None
        if delimiter.pattern is None:
            return _Found(start, cursor.at, {})
        while not cursor.has_ended:
            yield
        if delimiter.pattern not in self._matches:
            self._matches[delimiter.pattern] = self._all_matches(delimiter.pattern, delimiter.texts)
        return self._matches[delimiter.pattern].get(start)

    def _all_matches(self, pattern: str, openings: Sequence[str]) -> dict[int, _Found]:
        symbols, text = self._cursor.symbols, self._masked_text()
        offsets = [0, *accumulate(map(len, symbols))]
        starts = [offset for offset in offsets[:-1] if text.startswith(tuple(openings), offset)]
        try:
            matches = run_pattern("matches at", pattern, text, starts)
        except CheckpointError as error:
            _warn_of(error)
            return {}
        spelled, found = "".join(symbols), {}
        for start, end, spans in matches:
            captures = {name: spelled[first:last] for name, (first, last) in spans.items() if first >= 0}
            position = bisect_left(offsets, start)
            found[position] = _Found(position, bisect_left(offsets, end), captures)
        return found

    def _masked_text(self) -> str:
        """With special tokens spelled out, and with a character changed wherever ordinary text spells one."""
        pieces: list[str] = []
        for kind, run in groupby(self._cursor.symbols, type):
            if kind is SpecialToken:
                pieces += run
            else:
                symbols = self._cursor.splitter.of_text("".join(run))
                pieces += ["\ufffd" + each[1:] if isinstance(each, SpecialToken) else each for each in symbols]
        return "".join(pieces)


def _warn_of(error: CheckpointError) -> None:
    warn(f"a part of the answer is not parsed as the checkpoint's response_template says, since {error}")
