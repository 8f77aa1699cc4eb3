"""What a source holds, before any method has read it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias


class RawRecord(NamedTuple):
    place: str  # `file:line` or `data[3]`
    given: Mapping[Any, Any]  # as the user has it
    values: Mapping[Any, Any]  # the same, but for what only its storage added or coded
    has_cells: bool = False  # every value is text, whatever it stands for


class PlainText(NamedTuple):
    place: str
    pieces: Iterator[str]  # good until the source is asked for what follows


class BareText(NamedTuple):
    """A string in place of a record."""

    place: str
    text: str


SourceItem: TypeAlias = RawRecord | PlainText | BareText
