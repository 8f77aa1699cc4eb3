"""/v1/completions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from einloom._engine.grammar.token_texts import TokenTexts
from einloom._server.api.bodies import one_or_many
from einloom._server.api.choices import ChoicesBody, ChoicesReply
from einloom._server.api.logprobs import Alternatives, LogprobColumns, check_logprob_count
from einloom._server.api.sampling import schema_of
from einloom._server.catalogue import Catalogue
from einloom._server.jobs import AnswerNews, WritingOrder
from einloom._server.limits import MOST_ANSWERS
from einloom._server.refusals import naming, unimplemented
from einloom._server.wire import JsonObject, StreamEvent

_OPENAI_MAX_TOKENS = 16


class _CompletionBody(ChoicesBody):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None


def read(given: JsonObject, catalogue: Catalogue) -> _CompletionReply:
    body = _CompletionBody.read(given)
    served = catalogue.language_model(body.model)
    if body.best_of not in (None, 1, body.n):
        raise unimplemented("best_of")
    asked = one_or_many(body.prompt, "prompt", MOST_ANSWERS // body.n)
    schema = schema_of(body.response_format, "response_format")
    options = body.options(
        served, _OPENAI_MAX_TOKENS, max_tokens=body.max_tokens, logprobs=body.logprobs, schema=schema
    )
    prompts = []
    for param, prompt in asked.items():
        with naming(param):
            prompts.append(served.generator.encode(prompt, options))

    scores_prompts = body.echo and body.logprobs is not None
    order = WritingOrder(served.id, prompts, options, body.n, scores_prompts, body.stream)
    check_logprob_count(order, served.context_length)
    decode = served.generator.prompts.require_tokenizer().decode
    prompt_texts = [prompt if isinstance(prompt, str) else decode(prompt) for prompt in asked.values()]
    texts = None if body.logprobs is None else served.generator.grammars.token_texts()
    return _CompletionReply(order, body, prompt_texts, texts)


@dataclass
class _TextChoice:
    logprobs: LogprobColumns | None
    pieces: list[str] = field(default_factory=list)
    finish_reason: str | None = None


class _CompletionReply(ChoicesReply):
    def __init__(
        self, order: WritingOrder, body: _CompletionBody, prompt_texts: list[str], texts: TokenTexts | None
    ) -> None:
        super().__init__(order, "cmpl-", ("text_completion", "text_completion"), body.shows_usage)
        self._echoes, self._prompt_texts, self._texts = body.echo, prompt_texts, texts
        self._choices: dict[int, _TextChoice] = {}

    def _events(self, news: AnswerNews, is_first: bool) -> Iterator[StreamEvent]:
        choice = self._choices[news.choice] = self._begun_choice(news) if is_first else self._choices[news.choice]
        shown_pieces = 0 if is_first else len(choice.pieces)
        shown_tokens = 0 if is_first or not choice.logprobs else len(choice.logprobs.tokens)
        choice.pieces += [delta.content for delta in news.deltas]
        if choice.logprobs:
            # A harness that scores a prompt asks for one more token and drops the last entry, so an EOS must have one.
            choice.logprobs.add_answer(news.scores if self._echoes else news.scores[: news.new_tokens])
        choice.finish_reason = news.end and news.end.reason
        if self.is_stream and (len(choice.pieces) > shown_pieces or choice.logprobs or news.end):
            yield self._chunk(self._choice_since(news.choice, shown_pieces, shown_tokens))

    def _begun_choice(self, news: AnswerNews) -> _TextChoice:
        prompt = news.choice // self.order.samples
        text, columns = self._prompt_texts[prompt], LogprobColumns(self._texts) if self._texts else None
        if columns and self._echoes:
            columns.add_prompt(text, self.order.prompts[prompt].ids[0], news.prompt_scores)
        elif columns:
            columns.offset = len(text)
        return _TextChoice(columns, [text] if self._echoes else [])

    def _whole_choice(self, choice: int) -> JsonObject:
        return self._choice_since(choice, 0, 0)

    def _choice_since(self, index: int, pieces: int, tokens: int) -> JsonObject:
        choice = self._choices[index]
        text, logprobs = "".join(choice.pieces[pieces:]), choice.logprobs and choice.logprobs.since(tokens)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish_reason}
