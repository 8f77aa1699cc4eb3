"""What has been found in an answer so far."""

from __future__ import annotations

from typing import Any, NamedTuple, TypedDict


class ToolCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class AnswerDelta(NamedTuple):
    """Exactly one of these is set. A call comes whole, since until its end it may turn out to be content."""

    reasoning: str = ""
    content: str = ""
    tool_call: ToolCall | None = None


class AnswerParts:
    """Whitespace between a marker and the start or the end of a text is layout, and is left out. Any other stays."""

    def __init__(self, has_one_call: bool = False) -> None:
        self.deltas: list[AnswerDelta] = []
        self.is_reasoning = False
        self.is_closed = False  # by the one call that it may have
        self._has_one_call = has_one_call
        self._reasoning, self._content = _Trimmer(), _Trimmer()
        self._reasoning.is_beside_marker = True

    @property
    def has_content(self) -> bool:
        return self._content.has_begun

    def add_reasoning(self, text: str) -> None:
        self.is_reasoning = True
        if certain := self._reasoning.push(text):
            self._add(AnswerDelta(certain))

    def add_content(self, text: str) -> None:
        self.is_reasoning = False
        if certain := self._content.push(text):
            self._add(AnswerDelta("", certain))

    def add_call(self, call: ToolCall) -> None:
        self._add(AnswerDelta(tool_call=call))
        self.is_closed = self._has_one_call
        self.pass_marker()

    def pass_marker(self) -> None:
        self.is_reasoning, self._content.is_beside_marker = False, True

    def end(self) -> None:
        if (whitespace := "".join(self._content.held)) and not self._content.is_beside_marker:
            self._add(AnswerDelta(content=whitespace))

    def _add(self, delta: AnswerDelta) -> None:
        if not self.is_closed:
            self.deltas.append(delta)


class _Trimmer:
    def __init__(self) -> None:
        self.held: list[str] = []  # whitespace
        self.has_begun = False
        self.is_beside_marker = False  # one has come since the last other character

    def push(self, text: str) -> str:
        words = text.rstrip()
        if not words:
            self.held.append(text)
            return ""
        certain = words.lstrip() if self.is_beside_marker and not self.has_begun else "".join(self.held) + words
        self.held = [text[len(words) :]]
        self.has_begun, self.is_beside_marker = True, False
        return certain
