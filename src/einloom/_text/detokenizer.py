"""Token ids to text, one token at a time and in whole characters."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._text.tokenizer import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_CONTEXT_TOKENS = 16


class Detokenizer:
    """A token's text depends on its neighbours: it may hold part of a character, and SentencePiece drops a space at
    the start of a text. So new tokens are decoded behind the last ones shown, and the difference is their text.
    """

    def __init__(self, tokenizer: Tokenizer, preceding: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._shown = self._whole_characters_ending(preceding)
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        """The text that `token` completes, which may be none."""
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(INCOMPLETE):
            return ""
        self._shown, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        """What is left at the end. The bytes of an unfinished character become U+FFFD, as in `decode`."""
        text = self._pending_text()
        self._pending = []
        return text

    def _pending_text(self) -> str:
        before, after = self._decode(self._shown), self._decode(self._shown + self._pending)
        # With byte fallback, one stray byte spoils the whole run of bytes, also those that were already shown.
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)

    def _whole_characters_ending(self, ids: Sequence[int]) -> list[int]:
        for count in range(1, _MAX_CONTEXT_TOKENS + 1):
            tail = list(ids[-count:])
            text = self._decode(tail)
            if text and INCOMPLETE not in text:
                return tail
        return []

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)
