"""The ids of a text, cut to a length, without tokenising more of it than decides them."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any, Literal, NamedTuple

from einloom._errors import CheckpointError, DataError
from einloom._text.cut_edges import EdgeEffects, RunShortener, looks_only_nearby
from einloom._text.tokenizer import Tokenizer, failing_as, require_unicode
from einloom._text.tokenizer_classes import Backend, normalizer_steps

LONGEST_WINDOW = 500_000  # characters; tokenising takes some hundreds of bytes for each
_CHARACTERS_PER_TOKEN = 16  # more than ordinary text has, so that the first window is nearly always enough
_SHORTEST_WINDOW = 4096
_GROWTH = 4
_LONGEST_STRIDE = 1 << 16  # characters read at a time, once a long run has kept the window from filling


class CutText(NamedTuple):
    ids: list[int]  # with the special tokens around them
    was_cut: bool


class Truncator:
    """Gives the ids that tokenising a whole text and then cutting it to `limit` would give."""

    def __init__(self, tokenizer: Tokenizer, limit: int, keeps: Literal["start", "end"], lowers_case: bool) -> None:
        self._backend = _lowering(tokenizer._backend) if lowers_case else tokenizer._backend
        self._origin, self._keeps_start = tokenizer._origin, keeps == "start"
        self._room: int = limit - self._backend.num_special_tokens_to_add(False)
        if self._room < 1:
            raise CheckpointError(f"the checkpoint's maximum length, {limit}, leaves no room for text")
        self._first_window = min(max(_CHARACTERS_PER_TOKEN * limit, _SHORTEST_WINDOW), LONGEST_WINDOW)

    def __call__(self, text: str) -> CutText:
        require_unicode(text)
        with failing_as(DataError, "the checkpoint's tokenizer cannot encode this text"):
            encoding = self._encoding_of_enough(text)
        if encoding is None:
            raise DataError(
                f"this tokenizer would have to read more than {LONGEST_WINDOW:,} of the text's {len(text):,} "
                f"characters to be sure of the {self._room} tokens that are kept; shorten the text"
            )
        if was_cut := len(encoding) > self._room:
            # The second cut drops the first one's overflow, which would otherwise be post-processed piece by piece.
            for length in (self._room + 1, self._room):
                encoding.truncate(length, direction="right" if self._keeps_start else "left")
        with failing_as(CheckpointError, f"{self._origin} cannot add its special tokens"):
            ids = self._backend.post_process(encoding).ids
        if not ids:
            raise DataError("this checkpoint's tokenizer gives no token for an empty text; leave such texts out")
        return CutText(ids, was_cut)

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


def _lowering(backend: Backend) -> Backend:
    """As a step of the normaliser, unlike `str.lower`, this spares special tokens and has no rule for a final sigma."""
    from tokenizers import normalizers

    if any(isinstance(step, normalizers.Lowercase) for step in normalizer_steps(backend)):
        return backend
    lowering = copy.deepcopy(backend)
    lowering.normalizer = normalizers.Sequence([normalizers.Lowercase(), *normalizer_steps(lowering)])
    lowering.encode_special_tokens = backend.encode_special_tokens
    return lowering
