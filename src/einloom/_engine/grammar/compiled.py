"""A grammar that is known to compile, with what all its answers share."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from einloom._engine.grammar.matcher import Matcher, TokenTrie
from einloom._engine.grammar.token_texts import TokenTexts
from einloom._errors import DataError

_MOST_IDLE_LEXERS = 8
_MOST_ANSWERS_PER_LEXER = 16  # its states only grow in number


@dataclass
class _Lexer:
    at_start: Matcher  # whose copies share it
    answers: int = 0


class CompiledGrammar:
    def __init__(self, texts: TokenTexts, trie: TokenTrie, lark: str, subject: str) -> None:
        self.texts, self.trie = texts, trie
        self._lark, self._subject = lark, subject
        self._opening: NDArray[np.bool_] | None = None
        self._idle = deque([_Lexer(Matcher.compile_first(trie, lark, subject))], _MOST_IDLE_LEXERS)
        self._scout: Matcher | None = None

    def start(self) -> Matcher:
        """A matcher whose lexer no other is using, so that a limit which one answer hits fails no other.

        When it is dropped the lexer serves again, which spares compiling and keeps the states that it has built.
        """
        try:
            lexer = self._idle.pop()
            matcher = lexer.at_start.copy()
            matcher.allowed_bits()  # which renews the lexer's budget, or raises if that has run out
        except (IndexError, DataError):
            lexer = _Lexer(Matcher.compile(self.trie, self._lark, self._subject))
            matcher = lexer.at_start.copy()
            matcher.allowed_bits()
        lexer.answers += 1
        if lexer.answers < _MOST_ANSWERS_PER_LEXER:
            weakref.finalize(matcher, self._idle.append, lexer)
        return matcher

    def scout(self) -> Matcher:
        """For drafts alone. These share a lexer, which costs no compiling, and a limit that they hit fails nothing."""
        scout = self._scout
        if scout is None:
            scout = self._scout = Matcher.compile(self.trie, self._lark, self._subject)
        fresh = scout.copy()
        fresh.allowed_bits()  # only a mask sets the limits, without which a{1000000000} would be written out
        return fresh

    def drop_scouts(self) -> None:
        """After one has hit a limit, which it would pass on."""
        self._scout = None

    def allowed_opening(self, matcher: Matcher) -> NDArray[np.bool_]:
        """The first mask of an answer that starts a text, given its matcher."""
        if self._opening is None:
            self._opening = self.allowed_at_start_of_text(matcher)
        return self._opening

    def allowed_at_start_of_text(self, matcher: Matcher) -> NDArray[np.bool_]:
        """The trie holds each token as it reads within a text, so those that read otherwise are tried one by one."""
        allowed = np.unpackbits(matcher.allowed_bits(), bitorder="little").view(np.bool_)
        may_lead = allowed[self.trie.vocab_size :].tolist()
        for token, piece in self.texts.opening_pieces.items():
            is_worth_trying = not piece or may_lead[piece[0]]
            allowed[token] = is_worth_trying and matcher.count_allowed(self.trie.spell(piece)) == len(piece)
        return allowed
