"""A conversation, which forgets its oldest exchanges when the context is full."""

from __future__ import annotations

from collections.abc import Iterator

from einloom._engine.answer import Answer
from einloom._engine.generator import Generator
from einloom._engine.options import Options
from einloom._engine.requests import Generation
from einloom._text.prompts import PromptTooLongError


class Conversation:
    """Each turn renders all messages afresh, because a template may rewrite earlier ones; the engine finds the
    prefix that has not changed in its cache.
    """

    def __init__(self, generator: Generator, options: Options, system: str | None = None) -> None:
        generator.prompts.require_chat_template()
        self._generator = generator
        self._options = options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._exchanges: list[tuple[str, Answer]] = []
        self.forgotten = 0
        if self._opening:
            # A system message that is too long, or that the template refuses, would fail every turn.
            self._begin(0, "?")

    def clear(self) -> None:
        """Start afresh, with the same system message."""
        self._exchanges = []

    def ask(self, question: str) -> tuple[Answer, Iterator[str]]:
        """The answer, and the stream that writes it. An answer that is abandoned counts as far as it got.

        The oldest exchanges are forgotten when the context would otherwise leave the answer too little room.
        """
        room = min(self._options.max_tokens, self._generator.prompts.context_length // 4)
        for first in range(len(self._exchanges)):
            try:
                request = self._begin(first, question)
            except PromptTooLongError:
                continue
            if request.answer.max_tokens >= room:
                break
        else:
            first = len(self._exchanges)
            request = self._begin(first, question)
        self._exchanges = [*self._exchanges[first:], (question, request.answer)]
        self.forgotten += first
        return request.answer, self._generator.stream(request)

    def _begin(self, first_exchange: int, question: str) -> Generation:
        messages = list(self._opening)
        for asked, answer in self._exchanges[first_exchange:]:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer.text}]
        messages.append({"role": "user", "content": question})
        return self._generator.begin(messages, self._options, model_wrote_answers=True)
