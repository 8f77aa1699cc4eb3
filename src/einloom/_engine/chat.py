"""A conversation that keeps its KV cache between turns."""

from __future__ import annotations

from collections.abc import Iterator

from einloom._engine.answer import Answer
from einloom._engine.generator import Generator
from einloom._engine.options import Options
from einloom._text.prompts import PromptTooLongError


class Conversation:
    """Each turn renders all messages afresh, because a template may rewrite earlier ones; only the tokens after the
    prefix that the cache already holds are run.
    """

    def __init__(self, generator: Generator, options: Options) -> None:
        generator.prompts.require_chat_template()
        self._generator = generator
        self._options = options
        self._cache = generator.new_cache()
        self._exchanges: list[tuple[str, Answer]] = []
        self.forgotten = 0

    def ask(self, question: str) -> tuple[Answer, Iterator[str]]:
        """The answer, and the stream that writes it. An answer that is abandoned counts as far as it got.

        The oldest exchanges are forgotten when the context would otherwise leave the answer too little room.
        """
        room = min(self._options.max_tokens, self._generator.prompts.context_length // 4)
        for first in range(len(self._exchanges)):
            try:
                answer = self._begin(first, question)
            except PromptTooLongError:
                continue
            if answer.max_tokens >= room:
                break
        else:
            first = len(self._exchanges)
            answer = self._begin(first, question)
        self._exchanges = [*self._exchanges[first:], (question, answer)]
        self.forgotten += first
        return answer, self._generator.stream(answer, self._cache)

    def _begin(self, first_exchange: int, question: str) -> Answer:
        messages = []
        for asked, answer in self._exchanges[first_exchange:]:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer.text}]
        messages.append({"role": "user", "content": question})
        return self._generator.begin(messages, self._options, model_wrote_answers=True)
