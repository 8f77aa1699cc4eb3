"""Holding the calls of an answer that need not call: it is free until the marker that begins one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from einloom._engine.grammar.constraint import Constraint

if TYPE_CHECKING:
    from einloom._engine.grammar.token_texts import TokenTexts


class CallWatch:
    def __init__(self, marker: str, is_bare: bool, calls: Constraint, texts: TokenTexts) -> None:
        """`calls` is that of an answer which is nothing but calls. A bare marker counts only at an answer's start."""
        self._marker, self._is_bare, self._calls, self._texts = marker.encode(), is_bare, calls, texts

    def constraint_after(self, tokens: Sequence[int]) -> Constraint | None:
        """If the last of these tokens has completed the marker, the constraint on what follows."""
        if (begun := self._from_marker_on(tokens)) is None or self._calls.allowed_prefix(begun) < len(begun):
            return None
        for token in begun:
            self._calls.accept(token)
        return self._calls

    def _from_marker_on(self, tokens: Sequence[int]) -> list[int] | None:
        ending = b""
        for first in reversed(range(max(len(tokens) - len(self._marker), 0), len(tokens))):
            piece = self._texts.spelling(tokens[first])
            ending = piece + ending
            if (start := ending.find(self._marker)) < 0:
                continue
            is_new = start + len(self._marker) > len(ending) - len(self._texts.spelling(tokens[-1]))
            if not is_new or (self._is_bare and not self._is_blank(tokens[:first], piece[:start])):
                return None
            # The marker may begin in the middle of a token.
            opening = self._texts.encode(piece[start:]) if start else [tokens[first]]
            return [*opening, *tokens[first + 1 :]] if opening else None
        return None

    def _is_blank(self, tokens: Sequence[int], more: bytes) -> bool:
        return not more.strip() and not any(self._texts.pieces[token].strip() for token in tokens)
