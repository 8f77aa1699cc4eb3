"""Text to token ids and back, as tokenizer.json says."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any, SupportsIndex

from einloom._errors import CheckpointError, DataError, DTypeError, Error, OutOfRangeError
from einloom._text.tokenizer_cache import build_backend
from einloom._text.windows import WINDOW, ids_by_piece, ids_by_window

SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """A checkpoint's tokenizer. The two methods take the arguments of their namesakes in Transformers."""

    def __init__(
        self,
        definition: str,
        origin: object,
        _adjusted: Callable[[Any], Any] | None = None,
        _tidied: Callable[[str], str] | None = None,
    ) -> None:
        """`_adjusted` gives the backend to use from the one that `definition` describes. `_tidied` follows decoding."""
        self._origin, self._tidied = origin, _tidied
        with failing_as(CheckpointError, f"{origin} is not a valid tokenizer"):
            self._backend = build_backend(definition)
        if _adjusted is not None:
            self._backend = _adjusted(self._backend)
        # Presets left in the file by training would cut or pad a prompt unannounced.
        self._backend.no_truncation()
        self._backend.no_padding()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, with those that the checkpoint puts around a text (such as BOS) unless told otherwise."""
        if not isinstance(text, str):
            raise DTypeError(f"encode takes a string, not {type(text).__name__}")
        return list(self._ids(text, add_special_tokens))

    def decode(self, ids: Iterable[SupportsIndex], skip_special_tokens: bool = False) -> str:
        """The text of `ids`. Models often pad their vocabulary, so an id past the tokenizer's gives no text."""
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError as error:
            raise DTypeError(f"decode takes a sequence of integer token ids: {error}") from error
        if tokens and not 0 <= min(tokens) <= max(tokens) < 2**32:
            raise OutOfRangeError("decode takes token ids from 0 up to the size of the vocabulary")
        with failing_as(CheckpointError, f"{self._origin} cannot decode these tokens"):
            text = str(self._backend.decode(tokens, skip_special_tokens=bool(skip_special_tokens)))
        return text if self._tidied is None else self._tidied(text)

    def _ids(self, text: str, add_special_tokens: bool) -> Iterator[int]:
        """A long text is tokenised only as far as its ids are asked for."""
        if len(text) <= WINDOW:
            yield from self._encoding(text, add_special_tokens).ids
            return
        require_unicode(text)
        before, after = self._frame if add_special_tokens else ([], [])
        yield from before
        for ids in ids_by_window(lambda start, end: self._encoding(text[start:end], False), len(text)):
            yield from ids
        yield from after

    def _ids_of_pieces(self, pieces: Iterator[str]) -> Iterator[int]:
        """Those of the pieces joined, with the special tokens."""
        start = ""
        for piece in pieces:
            if len(start := start + piece) > WINDOW:
                break
        else:
            yield from self._ids(start, add_special_tokens=True)
            return
        yield from self._frame[0]
        for ids in ids_by_piece(lambda text: self._encoding(text, False), chain([start], pieces)):
            yield from ids
        yield from self._frame[1]

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that go before and after any text."""
        framed = self._encoding("a", add_special_tokens=True)
        own = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        return (framed.ids[: own[0]], framed.ids[own[-1] + 1 :]) if own else (framed.ids, [])

    @cached_property
    def _added_tokens(self) -> dict[int, Any]:
        """The library's record of each token that is found by its spelling, before the rest of a text is split."""
        return dict(self._backend.get_added_tokens_decoder())

    @cached_property
    def _special_spellings(self) -> dict[int, str]:
        return {number: token.content for number, token in self._added_tokens.items() if token.special}

    def _id_of(self, spelling: str) -> int | None:
        """None unless this is one token."""
        if SURROGATE.search(spelling):
            return None
        number: int | None = self._backend.token_to_id(spelling)
        if number is not None:
            return number
        ids = self.encode(spelling, add_special_tokens=False)
        return ids[0] if len(ids) == 1 else None

    def _encoding(self, text: str, add_special_tokens: bool) -> Any:
        require_unicode(text)
        with failing_as(DataError, "the checkpoint's tokenizer cannot encode this text"):
            return self._backend.encode(text, add_special_tokens=add_special_tokens)


def require_unicode(text: str) -> None:
    if not text.isascii() and (surrogate := SURROGATE.search(text)):
        raise DataError(f"the text is not valid Unicode at character {surrogate.start()}; give it as UTF-8")


@contextmanager
def failing_as(kind: type[Error], what: str) -> Iterator[None]:
    """The library raises plain exceptions, and for some broken files a Rust panic, which is not even that."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise kind(f"{what} ({error})") from error


def require_tokenizer(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise CheckpointError(
            "this checkpoint has no tokenizer.json, so it works on token ids only; "
            "to use text, write that file with Transformers' AutoTokenizer.save_pretrained()"
        )
    return tokenizer
