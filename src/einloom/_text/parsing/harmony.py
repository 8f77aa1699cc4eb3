"""Reading gpt-oss's answers, which are a run of messages. Each has a header with a channel, and may have a recipient.

<|channel|>analysis<|message|>Look it up.<|end|>
<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Oban"}<|call|>
"""

from __future__ import annotations

import re
import string

from einloom._text.answer_formats import AnswerForm
from einloom._text.parsing.cursor import MalformedError, Parsing, TextCursor, shown
from einloom._text.parsing.literals import checked, read_json_object
from einloom._text.parsing.parts import AnswerParts, ToolCall

_HEADER_STARTS = ("<|channel|>", "to=", "<|constrain|>")
_HEADER_END = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_CHANNELS = ("analysis", "commentary", "final")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_NAMESPACE = "functions."
_MOST_HEADER_WORDS = 3  # its channel, its recipient and its type


class HarmonyReader:
    def __init__(self, cursor: TextCursor, form: AnswerForm, parts: AnswerParts) -> None:
        self._cursor, self._form, self._parts = cursor, form, parts

    def read(self) -> Parsing[None]:
        if self._form.in_reasoning:
            yield from self._reasoning()
        while (yield from self._cursor.peek()):
            yield from self._message()

    def _message(self) -> Parsing[None]:
        cursor, parts = self._cursor, self._parts
        has_role = yield from cursor.take_loosely("<|start|>")
        if has_role:
            yield from cursor.take_loosely("assistant")
        start = cursor.at
        yield from cursor.skip_whitespace()
        if not (has_role or (yield from cursor.take_any(*_HEADER_STARTS))):
            yield from self._content(start)
            return
        ending = yield from cursor.advance_past(_HEADER_END, *_ENDS)
        header = cursor.since(start)
        recipient = _RECIPIENT.search(header)
        is_cut_off = not (ending or cursor.is_whole) and len(header.split()) <= _MOST_HEADER_WORDS
        if ending != _HEADER_END and not is_cut_off:
            header = yield from self._unended_header(start)
        channel = _CHANNEL.search(header)
        parts.pass_marker()
        if recipient:
            try:
                parts.add_call((yield from self._call(recipient[1])))
            except ValueError:
                yield from self._content(start)
        elif channel and channel[1] == "analysis":
            yield from self._reasoning()
        else:
            yield from self._content(cursor.at)

    def _unended_header(self, start: int) -> Parsing[str]:
        """The model has left out the header's end, so all that follows the channel's name is its message."""
        cursor = self._cursor
        cursor.at = start
        if (yield from cursor.take_loosely("<|channel|>")):
            yield from cursor.skip_whitespace()
            if not (yield from cursor.take_any(*_CHANNELS)):
                yield from cursor.take_while(string.ascii_lowercase.__contains__)
        return cursor.since(start)

    def _reasoning(self) -> Parsing[None]:
        yield from self._cursor.advance_past(*_ENDS, passed=self._parts.add_reasoning)
        self._parts.add_reasoning("\n")  # before any more of it
        self._parts.pass_marker()

    def _content(self, start: int) -> Parsing[None]:
        cursor, parts = self._cursor, self._parts
        parts.add_content(shown(cursor.symbols[start : cursor.at]))
        if (yield from cursor.advance_past(*_ENDS, passed=parts.add_content)):
            parts.add_content("\n")
            parts.pass_marker()

    def _call(self, recipient: str) -> Parsing[ToolCall]:
        cursor = self._cursor
        is_function = recipient.startswith(_NAMESPACE) or any(tool.name == recipient for tool in self._form.tools)
        name = recipient.removeprefix(_NAMESPACE)
        if not (self._form.may_call and is_function and name):
            raise MalformedError("the message is for no tool that was given")
        arguments = checked((yield from read_json_object(cursor)))
        if (yield from cursor.skip_whitespace()) and not (yield from cursor.take_any(*_ENDS)):
            raise MalformedError("more text follows the arguments")
        return ToolCall(name=name, arguments=arguments)
