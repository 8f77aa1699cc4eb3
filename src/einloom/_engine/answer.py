"""One answer as it grows: its tokens, its text, and when it ends."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from einloom._engine.options import Options
from einloom._text.detokenizer import Detokenizer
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


class Answer:
    def __init__(
        self,
        prompt: Prompt,
        options: Options,
        tokenizer: Tokenizer | None,
        eos_ids: Collection[int],
        context_length: int,
    ) -> None:
        self.prompt_ids = prompt.ids
        self.form = prompt.form
        self.options = options
        self.max_tokens = min(options.max_tokens, context_length - len(prompt.ids))
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: FinishReason | None = None if self.max_tokens else "length"
        self._eos_ids = () if options.ignore_eos else eos_ids
        self._stops = Stops(options.stop, tokenizer._special_spellings if tokenizer and options.stop else {})
        # A chat answer is a text of its own; any other continues its prompt, and so keeps a leading space.
        self._detokenizer = Detokenizer(tokenizer, () if prompt.is_chat else prompt.ids) if tokenizer else None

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
        return self._show(token, decoded)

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
        self.text += piece
        return piece

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(self.text, self.tokens, self.finish_reason, prompt_tokens=self.prompt_ids)
