"""Tokens with their logprobs, in OpenAI's two forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from einloom._engine.grammar.token_texts import TokenTexts
from einloom._engine.logprobs import ScoredToken
from einloom._server.jobs import WritingOrder
from einloom._server.limits import MOST_ALTERNATIVES, MOST_LOGPROBS
from einloom._server.refusals import RefusedError
from einloom._server.wire import JsonObject

Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]

_SLACK = 8  # bytes of a text that may lie between two of its tokens
_IMPOSSIBLE = -9999.0  # JSON has no infinity
_IS_CONTINUATION = bytes(range(0x80, 0xC0))  # of a character in UTF-8


def check_logprob_count(order: WritingOrder, context_length: int) -> None:
    """One answer's are bounded by the context alone, so that it needs no `max_tokens`."""
    options, lengths = order.options, [len(prompt.ids) for prompt in order.prompts]
    if options.logprobs is None or (len(lengths) * order.samples == 1 and not order.scores_prompts):
        return
    written = sum(min(options.max_tokens, context_length - length) for length in lengths)
    count = order.samples * (written + sum(lengths) * order.scores_prompts) * (1 + options.logprobs)
    if count > MOST_LOGPROBS:
        advice = "ask for fewer answers, alternatives or max_tokens"
        raise RefusedError(
            f"there could be {count:,} logprobs, over the limit of {MOST_LOGPROBS:,}; {advice}", "logprobs"
        )


def chat_entries(scores: Sequence[ScoredToken], texts: TokenTexts) -> list[JsonObject]:
    def entry(token: int, logprob: float) -> JsonObject:
        piece = texts.spelling(token)
        return {"token": _name(piece), "logprob": _finite(logprob), "bytes": list(piece)}

    return [
        entry(score.token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.likeliest.items()]}
        for score in scores
    ]


def spelling_of(text: str, scores: Sequence[ScoredToken], texts: TokenTexts) -> Sequence[ScoredToken]:
    """As few of the last tokens as hold the text, which leaves out a marker before it."""
    wanted, ending = text.encode(), b""
    for first in reversed(range(len(scores))):
        ending = texts.pieces[scores[first].token] + ending
        if wanted in ending:
            return scores[first:]
    return scores


class LogprobColumns:
    """The form of a plain completion: a list for each property. Offsets count characters from the prompt's start."""

    def __init__(self, texts: TokenTexts) -> None:
        self._texts = texts
        self.tokens: list[str] = []
        self._logprobs: list[float | None] = []
        self._likeliest: list[dict[str, float] | None] = []
        self._offsets: list[int] = []
        self.offset = 0

    def add_prompt(self, text: str, first: int, scores: Sequence[ScoredToken]) -> None:
        """A tokenizer may add a BOS or a space, and drop or change a character, so each token is looked for."""
        encoded, done, slack = text.encode(), 0, _SLACK
        for token, score in [(first, None), *((score.token, score) for score in scores)]:
            piece = self._texts.spelling(token)
            if not encoded.startswith(piece, done) and encoded.startswith(piece.removeprefix(b" "), done):
                piece = piece.removeprefix(b" ")
            if (start := encoded.find(piece, done, done + len(piece) + slack)) < 0:
                self._add(piece, score, b"")
                slack += _SLACK + len(piece)
                continue
            self.offset += _characters(encoded[done:start])
            self._add(piece, score, piece)
            done, slack = start + len(piece), _SLACK
        self.offset = len(text)

    def add_answer(self, scores: Sequence[ScoredToken]) -> None:
        for score in scores:
            self._add(self._texts.spelling(score.token), score, self._texts.pieces[score.token])

    def since(self, start: int) -> JsonObject:
        return {
            "tokens": self.tokens[start:],
            "token_logprobs": self._logprobs[start:],
            "top_logprobs": self._likeliest[start:],
            "text_offset": self._offsets[start:],
        }

    def _add(self, piece: bytes, score: ScoredToken | None, in_text: bytes) -> None:
        self.tokens.append(_name(piece))
        self._logprobs.append(score and _finite(score.logprob))
        self._likeliest.append(score and self._by_name(score, piece))
        self._offsets.append(self.offset)
        self.offset += _characters(in_text)

    def _by_name(self, score: ScoredToken, own_piece: bytes) -> dict[str, float]:
        """The token itself is among them, as OpenAI has it. Of two that read alike, the likelier stays."""
        named: dict[str, float] = {}
        for token, logprob in (score.likeliest | {score.token: score.logprob}).items():
            piece = own_piece if token == score.token else self._texts.spelling(token)
            named.setdefault(_name(piece), _finite(logprob))
        return named


def _characters(encoded: bytes) -> int:
    """That begin in it."""
    return len(encoded.translate(None, _IS_CONTINUATION))


def _name(piece: bytes) -> str:
    """Part of a character is spelt as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _finite(logprob: float) -> float:
    return _IMPOSSIBLE if logprob == float("-inf") else logprob
