"""One answer's place in its grammar."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from einloom._engine.grammar.scout import Scout
from einloom._errors import DataError

if TYPE_CHECKING:
    from einloom._engine.grammar.compiled import CompiledGrammar
    from einloom._engine.grammar.matcher import Matcher

# For each byte of a mask, the most that its eight logits may be. A minimum with these has no branch to mispredict.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.float32(np.inf), np.float32(-np.inf))
# The lexer's budget is renewed only by a mask, and greedy decoding may never ask for one.
_MOST_TOKENS_WITHOUT_MASK = 64


class Constraint:
    """A limit of llguidance, or a place from which no token leads on, is a DataError from any of these methods."""

    def __init__(self, grammar: CompiledGrammar, eos_ids: Collection[int], starts_a_text: bool) -> None:
        self._grammar, self._texts, self._trie = grammar, grammar.texts, grammar.trie
        self._eos_ids = frozenset(token for token in eos_ids if 0 <= token < self._trie.vocab_size)
        self._starts_a_text = starts_a_text
        self._started: Matcher | None = None
        self._scout = Scout(grammar)
        self._tokens: list[int] = []
        self._spelt: list[int] = []  # the same in tokens of the trie
        self._took_eos = False
        self._going_on: NDArray[np.uint8] | None = None
        self._tokens_since_mask = 0
        self._ceilings_of, self._ceilings = b"", np.empty(0, np.float32)

    def allowed_prefix(self, tokens: Sequence[int]) -> int:
        """How many of these could come next, in order."""
        if self._is_over:
            return int(len(tokens) > 0 and tokens[0] in self._eos_ids)
        spelt: list[int] = []
        ends: list[int] = []
        previous = self._tokens[-1] if self._tokens else None
        starts_a_text = self._starts_a_text
        for token in map(int, tokens):
            if token in self._eos_ids:
                spelt.append(self._trie.eos)
                ends.append(len(spelt))
                break
            if not 0 <= token < self._trie.vocab_size or token in self._texts.garbled_after(previous):
                break
            spelt += self._spelling(token, starts_a_text)
            ends.append(len(spelt))
            previous, starts_a_text = token, starts_a_text and not self._texts.pieces[token]
        count = self._matcher.count_allowed(spelt)
        return sum(end <= count for end in ends)

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Give -inf, in place, to every token that may not come next."""
        bits = self._bits_going_on()
        eos_ids = sorted(self._eos_ids) if self._matcher.may_end else []
        if not (eos_ids or bits.any()):
            raise self._matcher.dead_end()
        of_eos = logits[eos_ids]
        if bits.tobytes() != self._ceilings_of:  # within a string it seldom changes
            self._ceilings_of, self._ceilings = bits.tobytes(), _CEILINGS.take(bits, axis=0).reshape(-1)
        np.minimum(logits, self._ceilings[: len(logits)], out=logits)
        logits[eos_ids] = of_eos

    def accept(self, token: int) -> None:
        token = int(token)
        if not self.allowed_prefix([token]):
            self._bits_going_on()  # which raises if the cause is a limit
            raise DataError(f"token {token} may not come next under the answer's grammar")
        self._going_on = None
        if token in self._eos_ids:
            self._took_eos = True
            return
        spelling = self._spelling(token, self._starts_a_text)
        self._matcher.advance(spelling)
        self._spelt += spelling
        self._tokens.append(token)
        self._starts_a_text = self._starts_a_text and not self._texts.pieces[token]
        self._tokens_since_mask += 1
        if self._tokens_since_mask >= _MOST_TOKENS_WITHOUT_MASK:
            self._bits_going_on()

    def forced(self) -> list[int]:
        """Tokens that the grammar all but dictates next. Only a guess, as the model may cut the text otherwise."""
        if self._is_over:
            return []
        text = self._scout.dictated_after(self._spelt)
        if not text:
            return []
        # Whitespace may come before a key's colon, but hardly ever does, and most vocabularies join it to the quote.
        if text.endswith(b'"') and self._matcher.count_allowed(self._trie.spell(text + b":")) > len(text):
            text += b":"
        tokens = self._texts.encode(text)
        return tokens[: self.allowed_prefix(tokens)]

    @property
    def is_complete(self) -> bool:
        """The answer conforms, and nothing more may follow."""
        if self._is_over:
            return True
        if not self._matcher.may_end or self.allowed_prefix(self._tokens[-1:]):  # a guess that often spares a mask
            return False
        return not self._bits_going_on().any()

    def conforms(self, text: str) -> bool:
        """Whether this, which is what a stop string has left of the answer, would do as the whole of it."""
        # The text lacks the special tokens, so the answer's own tokens are followed as far as they spell it.
        encoded, spelt, done = text.encode(errors="replace"), [], 0
        for token in self._spelt:
            piece = self._trie.piece(token)
            if not encoded.startswith(piece, done):
                break
            spelt.append(token)
            done += len(piece)
        spelt += self._trie.spell(encoded[done:])
        matcher = self._grammar.start()
        for start in range(0, len(spelt), _MOST_TOKENS_WITHOUT_MASK):
            part = spelt[start : start + _MOST_TOKENS_WITHOUT_MASK]
            is_allowed = matcher.count_allowed(part) == len(part)
            if is_allowed:
                matcher.advance(part)
            matcher.allowed_bits()  # which raises if a limit was the cause
            if not is_allowed:
                return False
        return matcher.may_end

    @property
    def _matcher(self) -> Matcher:
        """Made on first use, as a request may wait long for its turn."""
        if self._started is None:
            self._started = self._grammar.start()
        return self._started

    @property
    def _is_over(self) -> bool:
        return self._took_eos or self._matcher.has_ended

    def _spelling(self, token: int, starts_a_text: bool) -> list[int]:
        """The tokens of the trie that stand for this one."""
        if starts_a_text and token in self._texts.opening_pieces:
            return self._trie.spell(self._texts.opening_pieces[token])
        return [token]

    def _bits_going_on(self) -> NDArray[np.uint8]:
        """A bit for each of the model's tokens, other than EOS, that may come next."""
        if self._going_on is not None:
            return self._going_on
        whole_bytes, spare_bits = divmod(self._trie.vocab_size, 8)
        if self._is_over:
            bits = np.zeros(whole_bytes + 1, np.uint8)
        elif not self._starts_a_text:
            bits = self._matcher.allowed_bits()
        elif self._tokens:  # which were all special
            bits = np.packbits(self._grammar.allowed_at_start_of_text(self._matcher), bitorder="little")
        else:
            bits = np.packbits(self._grammar.allowed_opening(self._matcher), bitorder="little")
        bits = bits[: whole_bytes + 1]
        bits[-1] &= (1 << spare_bits) - 1
        for token in self._eos_ids | self._texts.garbled_after(self._tokens[-1] if self._tokens else None):
            bits[token // 8] &= 0xFF ^ (1 << token % 8)
        self._going_on, self._tokens_since_mask = bits, 0
        return bits
