"""Looking ahead in a grammar, apart from the matcher that decides what an answer may say."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from einloom._errors import DataError

if TYPE_CHECKING:
    from einloom._engine.grammar.compiled import CompiledGrammar
    from einloom._engine.grammar.matcher import Matcher

_MOST_BYTES = 256


class Scout:
    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._matcher: Matcher | None = None
        self._seen = 0
        self._has_failed = False

    def dictated_after(self, answer: Sequence[int]) -> bytes:
        """`answer` is in tokens of the trie, and only grows. Past a limit there are no more drafts, and that is all."""
        if self._has_failed:
            return b""
        try:
            if self._matcher is None:
                self._matcher = self._grammar.scout()
            self._matcher.advance(list(answer[self._seen :]))
            self._seen = len(answer)
            return self._matcher.dictated()[:_MOST_BYTES]
        except DataError:
            self._has_failed = True
            self._grammar.drop_scouts()
            return b""
