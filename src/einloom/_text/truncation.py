"""The ids of a text, cut to a length, without tokenising more of it than decides them."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, Literal, NamedTuple

from einloom._errors import CheckpointError, DataError
from einloom._text.cut_edges import EdgeEffects, RunShortener, looks_only_nearby
from einloom._text.tokenizer import Tokenizer, failing_as, require_unicode
from einloom._text.tokenizer_classes import Backend, normalizer_steps
from einloom._text.windows import ids_by_window

LONGEST_WINDOW = 500_000  # characters; tokenising takes some hundreds of bytes for each
_CHARACTERS_PER_TOKEN = 16  # more than ordinary text has, so that the first window is nearly always enough
_SHORTEST_WINDOW = 4096
_GROWTH = 4
_LONGEST_STRIDE = 1 << 16  # characters read at a time, once a long run has kept the window from filling
_CANNOT_ENCODE = "the checkpoint's tokenizer cannot encode this text"


class CutText(NamedTuple):
    ids: list[int]  # with the special tokens around them
    was_cut: bool
    types: list[int] | None = None  # of a pair's tokens


class _FramePart(NamedTuple):
    text: int | None  # which of a pair's texts goes here, or None for the special token
    token: int
    type: int


class Truncator:
    """Gives the ids that tokenising a whole text, or a pair, and then cutting it to `limit` would give."""

    def __init__(
        self, tokenizer: Tokenizer, limit: int, keeps: Literal["start", "end"], lowers_case: bool, frames: bool = True
    ) -> None:
        """Unless it `frames` a text, no special tokens are put around one."""
        self._backend = _lowering(tokenizer._backend) if lowers_case else tokenizer._backend
        self._origin, self._keeps_start = tokenizer._origin, keeps == "start"
        self._limit, self._frames = limit, frames
        self._room = self._room_for(is_pair=False) if frames else limit
        self._first_window = min(max(_CHARACTERS_PER_TOKEN * limit, _SHORTEST_WINDOW), LONGEST_WINDOW)
        self._last_first: tuple[str, list[int]] = "", []  # a query comes again with each document

    def __call__(self, text: str) -> CutText:
        encoding = self._enough(text)
        if was_cut := len(encoding) > self._room:
            # The second cut drops the first one's overflow, which would otherwise be post-processed piece by piece.
            for length in (self._room + 1, self._room):
                encoding.truncate(length, direction="right" if self._keeps_start else "left")
        with failing_as(CheckpointError, f"{self._origin} cannot add its special tokens"):
            ids = (self._backend.post_process(encoding) if self._frames else encoding).ids
        return CutText(_not_empty(ids), was_cut)

    def pair(self, first: str, second: str) -> CutText:
        """The longer text is cut first, down to half of the room, and keeps the odd token if both are cut."""
        if (known := self._last_first)[0] != first:
            known = self._last_first = first, self._enough(first).ids
        texts, room = [known[1], self._enough(second).ids], self._room_for(is_pair=True)
        if was_cut := sum(map(len, texts)) > room:
            longer = int(len(texts[0]) <= len(texts[1]))
            if min(map(len, texts)) > self._room and room % 2:  # then either may have been read only in part
                longer = int(not self._has_more_tokens(first, second))
            share = min(len(texts[1 - longer]), room // 2)
            texts = [self._kept(ids, room - share if n == longer else share) for n, ids in enumerate(texts)]
        ids: list[int] = []
        types: list[int] = []
        for part in self._pair_frame:
            tokens = [part.token] if part.text is None else texts[part.text]
            ids += tokens
            types += [part.type] * len(tokens)
        return CutText(_not_empty(ids), was_cut, types)

    def _room_for(self, is_pair: bool) -> int:
        room: int = self._limit - self._backend.num_special_tokens_to_add(is_pair)
        if room < 1:
            raise CheckpointError(f"the checkpoint's maximum length, {self._limit}, leaves no room for text")
        return room

    def _kept(self, ids: list[int], count: int) -> list[int]:
        return ids[:count] if self._keeps_start else ids[len(ids) - count :]

    def _has_more_tokens(self, text: str, other: str) -> bool:
        """Reads only as far as the shorter one goes."""

        def tokens(whole: str) -> Iterator[int]:
            windows = ids_by_window(lambda start, end: self._encoding(whole[start:end]), len(whole))
            return chain.from_iterable(windows)

        with failing_as(DataError, _CANNOT_ENCODE):
            unmatched = (pair for pair in zip_longest(tokens(text), tokens(other)) if None in pair)
            return next(unmatched, (None, None))[0] is not None

    @cached_property
    def _pair_frame(self) -> list[_FramePart]:
        """Found by framing two samples, each of whose first token stands for its text."""
        with failing_as(CheckpointError, f"{self._origin} cannot add its special tokens"):
            framed = self._backend.encode("a", "a")
        parts = list(map(_FramePart, framed.sequence_ids, framed.ids, framed.type_ids))
        before = [None, *framed.sequence_ids]
        frame = [part for part, previous in zip(parts, before) if part.text is None or part.text != previous]
        if not {0, 1} <= {part.text for part in frame}:
            raise CheckpointError(f"{self._origin} has no place for two texts")
        return frame

    def _enough(self, text: str) -> Any:
        require_unicode(text)
        with failing_as(DataError, _CANNOT_ENCODE):
            encoding = self._encoding_of_enough(text)
        if encoding is None:
            raise DataError(
                f"this tokenizer would have to read more than {LONGEST_WINDOW:,} of the text's {len(text):,} "
                f"characters to be sure of the {self._room} tokens that are kept; shorten the text"
            )
        return encoding

    def _encoding_of_enough(self, text: str) -> Any:
        """Of a window at the end that is kept, which grows until more tokens are settled than there is room for."""
        if len(text) <= self._first_window or not self._looks_only_nearby:
            return self._encoding(text) if len(text) <= LONGEST_WINDOW else None
        window, taken, size = "", 0, self._first_window
        while True:
            while len(window) < size and taken < len(text):
                stride = max(size // _GROWTH, min(taken // 2, _LONGEST_STRIDE))
                window = self._shortened(self._extended(window, text, taken, stride))
                taken += stride
            encoding = self._encoding(window)
            if taken >= len(text) or self._edge_effects.spare_more_than(self._room, window, encoding):
                return encoding
            if size == LONGEST_WINDOW:
                return None
            size = min(size * _GROWTH, LONGEST_WINDOW)

    def _extended(self, window: str, text: str, taken: int, count: int) -> str:
        if self._keeps_start:
            return window + text[taken : taken + count]
        end = len(text) - taken
        return text[max(end - count, 0) : end] + window

    def _encoding(self, text: str) -> Any:
        return self._backend.encode(text, add_special_tokens=False)

    @cached_property
    def _looks_only_nearby(self) -> bool:
        return looks_only_nearby(self._backend)

    @cached_property
    def _edge_effects(self) -> EdgeEffects:
        return EdgeEffects(self._backend, self._keeps_start)

    @cached_property
    def _shortened(self) -> RunShortener:
        return RunShortener(self._backend)


def _not_empty(ids: list[int]) -> list[int]:
    if not ids:
        raise DataError("this checkpoint's tokenizer gives no token for an empty text; leave such texts out")
    return ids


def _lowering(backend: Backend) -> Backend:
    """As a step of the normaliser, unlike `str.lower`, this spares special tokens and has no rule for a final sigma."""
    from tokenizers import normalizers

    if any(isinstance(step, normalizers.Lowercase) for step in normalizer_steps(backend)):
        return backend
    lowering = copy.deepcopy(backend)
    lowering.normalizer = normalizers.Sequence([normalizers.Lowercase(), *normalizer_steps(lowering)])
    lowering.encode_special_tokens = backend.encode_special_tokens
    return lowering
