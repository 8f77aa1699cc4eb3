"""Writing text that came from a model or a checkpoint, which must not be able to drive the terminal."""

from __future__ import annotations

import codecs
import json
import re
import sys
from collections.abc import Sequence

from einloom._launcher import rank

# A control sequence (CSI), or a control string (OSC, DCS and their like), short of its terminator.
_SEQUENCE = r"(?:\x1b\[|\x9b)[0-?]*[ -/]*"
_STRING = r"(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x9c\n]*"
_ESCAPE = r"\x1b[ -/]*"
# The last alternative removes every control character but tab and newline, and so disarms whatever the others miss.
_CONTROL = re.compile(rf"{_SEQUENCE}[@-~]|{_STRING}|{_ESCAPE}[0-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNFINISHED = re.compile(rf"(?:{_SEQUENCE}|{_STRING}|{_ESCAPE})\Z")
_SEPARATORS = re.compile(r"[\t-\r\x1c-\x1e\x85\u2028\u2029]")
# JSON allows these in a string, but they drive a terminal, end a line for some readers, or cannot be encoded.
_UNSAFE_IN_JSON = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class ControlFilter:
    """Removes control sequences from text that arrives in pieces, also those that span pieces."""

    def __init__(self) -> None:
        self._held = ""

    def push(self, piece: str) -> str:
        text = self._held + piece
        unfinished = _UNFINISHED.search(text)
        end = unfinished.start() if unfinished else len(text)
        self._held = text[end:]
        return _CONTROL.sub("", text[:end])


def note(message: str) -> None:
    """A line on stderr, from the first rank only."""
    if rank() == 0:
        print(harmless(message), file=sys.stderr, flush=True)


def harmless(text: str) -> str:
    return _CONTROL.sub("", text)


def as_field(text: str) -> str:
    """Harmless, and without the tabs and line ends that would make it several fields of a table."""
    return harmless(_SEPARATORS.sub(" ", text))


def print_json(value: object) -> None:
    """One line on stdout that loses nothing and is harmless, as it escapes what cannot be written safely."""
    stdout = sys.__stdout__ or sys.stdout  # a progress bar's stand-in for it names no encoding
    is_utf8 = codecs.lookup(stdout.encoding).name == "utf-8"
    line = json.dumps(value, ensure_ascii=not is_utf8)
    print(_UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", line), flush=True)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
