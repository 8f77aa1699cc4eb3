"""Tokenising a long text in bounded memory, with the ids that it would get whole.

The tokenizers library needs some hundred bytes for each character. So the text is read in windows that overlap, and two
are joined only where they agree on every token of the overlap's middle, far from the edge of either. A middle
without tokens proves nothing.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from einloom._errors import DataError

WINDOW = 32_768  # characters, as the next three
_OVERLAP = 2_048
_MARGIN = 512
_WIDEST = 1_048_576
# In a run such as "aaaa" or "1234", where the tokens fall depends on where the run is entered.
_ENTRIES = 8

# From a start and an end in the text to the library's encoding of what lies between.
_Encode = Callable[[int, int], Any]
# From a position to itself, or to the text's end if that comes first.
_Reach = Callable[[int], int]


class _Window(NamedTuple):
    start: int
    end: int
    ids: list[int]
    offsets: list[tuple[int, int]]  # from `start`

    def first_past(self, position: int) -> int:
        """The index of the first token that ends after this position of the text."""
        return bisect_right(self.offsets, position - self.start, key=lambda offset: offset[1])

    def tokens_between(self, low: int, high: int) -> list[tuple[int, int]]:
        """Each id with the place where it starts."""
        last = bisect_left(self.offsets, high - self.start, key=lambda offset: offset[0])
        return [(self.ids[i], self.start + self.offsets[i][0]) for i in range(self.first_past(low), last)]


def ids_by_window(encode: _Encode, length: int) -> Iterator[list[int]]:
    """The ids of a text of `length` characters, some thousands at a time."""
    return _joined(encode, lambda position: min(position, length))


def ids_by_piece(encode_text: Callable[[str], Any], pieces: Iterator[str]) -> Iterator[list[int]]:
    """The same for a text that arrives in pieces, of which only the last few windows' worth is kept."""
    held, offset = "", 0

    def reach(position: int) -> int:
        nonlocal held, offset
        while offset + len(held) < position and (piece := next(pieces, None)) is not None:
            dropped = max(len(held) - 2 * _WIDEST, 0)  # no window starts so far before the position
            held, offset = held[dropped:] + piece, offset + dropped
        return min(position, offset + len(held))

    return _joined(lambda start, end: encode_text(held[start - offset : end - offset]), reach)


def _joined(encode: _Encode, reach: _Reach) -> Iterator[list[int]]:
    window, given = _read(encode, 0, reach(WINDOW)), 0
    while reach(window.end + 1) > window.end:
        low, high = window.end - _OVERLAP + _MARGIN, window.end - _MARGIN
        middle = window.tokens_between(low, high)
        entries = _entries(window) if middle else ()
        successors = (_read(encode, start, reach(start + WINDOW)) for start in entries)
        successor = next((other for other in successors if other.tokens_between(low, high) == middle), None)
        if successor is None:
            window = _widened(encode, window, reach)
        else:
            yield window.ids[given : window.first_past(low)]
            window, given = successor, successor.first_past(low)
    yield window.ids[given:]


def _read(encode: _Encode, start: int, end: int) -> _Window:
    encoding = encode(start, end)
    return _Window(start, end, encoding.ids, encoding.offsets)


def _entries(window: _Window) -> range:
    """Where the next window may start: at a token near the start of the overlap, or just before it."""
    start = window.end - _OVERLAP
    token = window.first_past(start)
    if token < len(window.ids):
        start = max(start - _MARGIN, min(start, window.start + window.offsets[token][0]))
    return range(start, start - _ENTRIES, -1)


def _widened(encode: _Encode, window: _Window, reach: _Reach) -> _Window:
    width = 2 * (window.end - window.start)
    if width > _WIDEST:
        raise DataError(
            f"the text has a word or a run of over {_WIDEST // 2:,} characters that cannot be tokenised in parts, "
            f"after character {window.start:,}; break it up"
        )
    return _read(encode, window.start, reach(window.start + width))
