"""The bytes that each token adds to an answer. They are read from the decoder that will write the answer."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property

from einloom._errors import CheckpointError, DataError
from einloom._formats.gguf.tokenizer_steps import BYTE_SPELLINGS
from einloom._text.detokenizer import INCOMPLETE, Detokenizer
from einloom._text.tokenizer import Tokenizer, failing_as
from einloom._text.tokenizer_files import LOOSE_SPELLINGS

_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
# In a byte-level vocabulary a printable byte is spelt as itself, and the others in turn from U+0100.
_BYTE_OF = {spelling: byte for byte, spelling in BYTE_SPELLINGS.items()}
_CHECKED_PAIRS = 200
# Transformers' clean-up removes the space from each of these, or from " ' " both.
_CLEANED_UP = [spelling.encode() for spelling in LOOSE_SPELLINGS]


class TokenTexts:
    """A token with no bytes adds no text: it is special, or it only pads the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._garbled: dict[int, frozenset[int]] = {}
        with failing_as(CheckpointError, f"{tokenizer._origin} cannot decode its own tokens"):
            self._anchor = self._plain_token()
            lead = len(self._decode([self._anchor]))
            self.pieces = self._each_token(lambda token: self._decode([self._anchor, token])[lead:])

    @cached_property
    def opening_pieces(self) -> dict[int, bytes]:
        """Of the tokens that read otherwise at the start of a text, where SentencePiece drops a space."""
        alone = self._each_token(lambda token: self._decode([token]))
        return {token: piece for token, piece in enumerate(alone) if self.pieces[token] not in (piece, b"")}

    def spelling(self, token: int) -> bytes:
        """As `pieces`, but a special token is spelt out."""
        return self.pieces[token] or self.tokenizer._special_spellings.get(token, "").encode()

    def starts_a_text(self, preceding: Sequence[int]) -> bool:
        """Whether the next token is decoded as an opening one."""
        for token, piece in self.opening_pieces.items():
            if piece.isascii():
                return Detokenizer(self.tokenizer, preceding).push(token).encode() == piece
        return False

    def garbled_after(self, previous: int | None) -> frozenset[int]:
        """The tokens that clean-up would keep from reading as their pieces, were they to follow this one."""
        if self.tokenizer._tidied is None or previous is None:
            return frozenset()
        if previous not in self._garbled:
            self._garbled[previous] = self._find_garbled(previous)
        return self._garbled[previous]

    def encode(self, text: bytes) -> list[int]:
        """As the tokenizer would cut this in the middle of a text, or nothing if it cannot."""
        for lead in ("", "\n"):  # SentencePiece gives its space to the lead
            tokens = self.tokenizer.encode(lead + text.decode(errors="ignore"), add_special_tokens=False)
            ending = b""
            for start in reversed(range(len(tokens))):
                if tokens[start] >= self._vocab_size:
                    break
                ending = self.pieces[tokens[start]] + ending
                if ending == text:
                    return tokens[start:]
        return []

    def _decode(self, ids: list[int]) -> str:
        """`Tokenizer.decode` without its checks, which take most of its time."""
        text: str = self.tokenizer._backend.decode(ids, skip_special_tokens=True)
        return text if self.tokenizer._tidied is None else self.tokenizer._tidied(text)

    def _plain_token(self) -> int:
        """A word if there is one, since that has no bearing on the text of the next token."""
        for token in range(self._vocab_size):
            if self._decode([token]).isalnum():
                return token
        return 0

    def _each_token(self, text_of: Callable[[int], str]) -> list[bytes]:
        return [self._bytes_of(token, text_of(token)) for token in range(self._vocab_size)]

    def _bytes_of(self, token: int, text: str) -> bytes:
        """Part of a character decodes to U+FFFD, so its bytes have to come from the token's spelling."""
        if INCOMPLETE not in text:
            return text.encode()
        spelling = self.tokenizer._backend.id_to_token(token) or ""
        if fallback := _BYTE_FALLBACK.fullmatch(spelling):
            piece = bytes.fromhex(fallback[1])
        elif all(character in _BYTE_OF for character in spelling):
            piece = bytes(_BYTE_OF[character] for character in spelling)
            if piece.decode(errors="replace") != text:
                piece = piece.removeprefix(b" ")
        else:
            return text.encode()
        return b"" if b"\xff" in piece else piece  # no UTF-8 has this byte, and llguidance marks special tokens by it

    def _find_garbled(self, previous: int) -> frozenset[int]:
        rests = tuple(
            spelling[cut:]
            for spelling in _CLEANED_UP
            for cut in range(1, len(spelling))
            if self.pieces[previous].endswith(spelling[:cut])
        )
        suspects = [token for token, piece in enumerate(self.pieces) if piece.startswith(rests)] if rests else []
        return frozenset(token for token in suspects if not self._reads_as_its_piece(token, previous))

    def _reads_as_its_piece(self, token: int, previous: int) -> bool:
        detokenizer = Detokenizer(self.tokenizer, [self._anchor])
        text = detokenizer.push(previous) + detokenizer.push(token) + detokenizer.flush()
        return text == (self.pieces[previous] + self.pieces[token]).decode(errors="replace")

    def check_that_pieces_add_up(self) -> None:
        """They do not where a token marks the end of a word, as the space then shows only with the next token."""
        words = [token for token, piece in enumerate(self.pieces) if piece.strip().isalnum()]
        for token in words[:: max(1, len(words) // _CHECKED_PAIRS)]:
            if not (self._reads_as_its_piece(self._anchor, token) and self._reads_as_its_piece(token, self._anchor)):
                raise DataError(
                    "in the model's tokenizer a token's text depends on its neighbours, "
                    "so a grammar cannot hold its answers"
                )
