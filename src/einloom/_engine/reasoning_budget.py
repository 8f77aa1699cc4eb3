"""Ending a model's reasoning for it, once that has had its share of tokens."""

from __future__ import annotations

from collections import deque

from einloom._engine.answer import Answer


class ReasoningBudget:
    def __init__(self, tokens: int, closer: list[int]) -> None:
        self._tokens, self._unwritten = tokens, deque(closer)
        self._is_spent = False

    def dictated(self, answer: Answer) -> int | None:
        """The answer's next token, unless that is the model's choice."""
        # While the parser holds text back, the model may be halfway through the closer itself.
        has_just_reasoned = answer.is_reasoning and answer.delta_ends[-1:] == [len(answer.tokens)]
        self._is_spent = self._is_spent or (has_just_reasoned and len(answer.tokens) >= self._tokens)
        return self._unwritten.popleft() if self._is_spent and self._unwritten else None
