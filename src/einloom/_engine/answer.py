"""One answer as it grows: its tokens, its text, and when it ends."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from einloom._engine.options import Options
from einloom._text.detokenizer import Detokenizer
from einloom._text.parsing.parser import AnswerParser
from einloom._text.parsing.parts import AnswerDelta, ToolCall
from einloom._text.prompts import Prompt
from einloom._text.stop_strings import Stops
from einloom._text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]
_NO_TOKEN = -1


@dataclass(frozen=True)
class Completion:
    """What `generate` returns: the new text and ids, without EOS, and why they ended. Only those are compared."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    _: KW_ONLY
    prompt_tokens: list[int] = field(default_factory=list, compare=False, repr=False)
    cached_tokens: int = field(default=0, compare=False, repr=False)
    logprobs: NDArray[np.float32] | None = field(default=None, compare=False, repr=False)
    top_logprobs: list[dict[int, float]] | None = field(default=None, compare=False, repr=False)
    content: str = field(default="", compare=False, repr=False)
    reasoning: str = field(default="", compare=False, repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list, compare=False, repr=False)


class _Special(NamedTuple):
    position: int  # in the text
    spelling: str


class Answer:
    """`deltas` is the text so far, parsed. It only grows, so a reader need only remember how many it has seen."""

    def __init__(
        self,
        prompt: Prompt,
        options: Options,
        tokenizer: Tokenizer | None,
        eos_ids: Collection[int],
        context_length: int,
    ) -> None:
        self.prompt_ids = prompt.ids
        self.options = options
        self.max_tokens = min(options.max_tokens, context_length - len(prompt.ids))
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: FinishReason | None = None if self.max_tokens else "length"
        self._eos_ids = () if options.ignore_eos else eos_ids
        self._stops = Stops(options.stop, tokenizer._special_spellings if tokenizer and options.stop else {})
        self._detokenizer = Detokenizer(tokenizer, prompt.preceding) if tokenizer else None
        self._parser = AnswerParser(prompt.form, tokenizer) if prompt.form and tokenizer else None
        self.deltas: list[AnswerDelta] = self._parser.deltas if self._parser else []
        self._special_spellings = tokenizer._special_spellings if tokenizer and self._parser else {}
        # A special token waits for the text before it, which may be held back as the start of a stop string.
        self._waiting: deque[_Special] = deque()
        self._decoded_length = 0
        self.reasoning_tokens = 0
        self.delta_ends: list[int] = []  # for each delta, how many tokens there were when it came

    def accept(self, token: int) -> str:
        """Take the model's next token, and return the text that can now be shown."""
        decoded = ""
        if token in self._eos_ids:
            self.finish_reason = "stop"
        else:
            self.tokens.append(token)
            if self._detokenizer:
                decoded = self._detokenizer.push(token)
            if len(self.tokens) == self.max_tokens:
                self.finish_reason = "length"
        piece = self._show(token, decoded)
        if self.is_reasoning:
            self.reasoning_tokens = len(self.tokens)
        return piece

    @property
    def stop_string(self) -> str | None:
        """The one that has ended it."""
        return self._stops.found

    @property
    def is_reasoning(self) -> bool:
        return self._parser is not None and self._parser.parts.is_reasoning

    def finish(self) -> str:
        """End with "stop", as EOS would, and return the text that was held back.

        An answer that has just reached its length is whole after all, so that ends with "stop" too.
        """
        has_ended, self.finish_reason = self.finish_reason is not None, "stop"
        return "" if has_ended else self._show(_NO_TOKEN, "")

    def _show(self, token: int, decoded: str) -> str:
        if self.finish_reason and self._detokenizer:
            decoded += self._detokenizer.flush()

        piece = self._stops.push(token, decoded, is_last=self.finish_reason is not None)
        if self._stops.stopped:
            self.finish_reason = "stop"
        self._decoded_length += len(decoded)
        if token in self._special_spellings:
            self._waiting.append(_Special(self._decoded_length, self._special_spellings[token]))
        if self._parser:
            self._parse(self._parser, piece)
        elif piece:
            self.deltas.append(AnswerDelta(content=piece))
        self.delta_ends += [len(self.tokens)] * (len(self.deltas) - len(self.delta_ends))
        self.text += piece
        return piece

    def _parse(self, parser: AnswerParser, piece: str) -> None:
        """The `piece` that follows `text`, with the special tokens in their places."""
        done = 0
        while self._waiting and (place := self._waiting[0].position - len(self.text)) <= len(piece):
            parser.push(piece[done:place])
            parser.push_special(self._waiting.popleft().spelling)
            done = place
        parser.push(piece[done:])
        if parser.parts.is_closed:
            self.finish_reason = "stop"
        elif self.finish_reason:
            parser.end(is_whole=self.finish_reason == "stop" and not self._stops.stopped)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(
            self.text,
            self.tokens,
            self.finish_reason,
            prompt_tokens=self.prompt_ids,
            content="".join(delta.content for delta in self.deltas),
            reasoning="".join(delta.reasoning for delta in self.deltas),
            tool_calls=[delta.tool_call for delta in self.deltas if delta.tool_call],
        )
