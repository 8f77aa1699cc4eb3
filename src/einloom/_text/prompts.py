"""From a prompt in any of its forms to token ids that the model can take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from einloom._errors import DataError, OutOfRangeError
from einloom._tensor.tensor import Tensor
from einloom._text.chat_template import ChatTemplate, Message
from einloom._text.tokenizer import Tokenizer, require_tokenizer

_FORMS = 'a string, a list of {"role", "content"} messages or a list of integer token ids'


class PromptTooLongError(DataError):
    """A prompt has more tokens than the model's context."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    is_chat: bool


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer | None
    chat_template: ChatTemplate | None
    special_tokens: Mapping[str, str]
    vocab_size: int
    context_length: int

    def encode(self, prompt: object) -> Prompt:
        prompt = as_lists(prompt)
        is_chat = False
        if isinstance(prompt, str):
            ids = self.encode_text(prompt, add_special_tokens=True)
        elif not isinstance(prompt, list | tuple):
            raise DataError(f"a prompt is {_FORMS}, not {type(prompt).__name__}")
        elif all(isinstance(token, Integral) and not isinstance(token, bool) for token in prompt):
            ids = [int(token) for token in prompt]
        elif isinstance(prompt[0], Mapping):
            ids, is_chat = self._encode_chat(prompt), True
        else:
            raise DataError(f"a prompt is {_FORMS}, not {prompt!r:.80}")

        if not ids:
            raise DataError("the prompt is empty; give at least one token to continue from")
        check_length(len(ids), self.context_length)
        check_token_range(min(ids), max(ids), self.vocab_size)
        return Prompt(ids, is_chat)

    def require_tokenizer(self) -> Tokenizer:
        return require_tokenizer(self.tokenizer)

    def require_chat_template(self) -> ChatTemplate:
        self.require_tokenizer()
        if self.chat_template is None:
            raise DataError("this model has no chat template; give it plain text, or use an instruction-tuned model")
        return self.chat_template

    def _encode_chat(self, messages: Sequence[Message]) -> list[int]:
        return self.encode_text(self.require_chat_template().render(messages), add_special_tokens=False)

    def encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where the tokenizer starts texts with BOS there is exactly one, whether or not `text` spells it out."""
        tokenizer = self.require_tokenizer()
        ids = tokenizer.encode(text, add_special_tokens)
        bos = tokenizer.encode(self.special_tokens.get("bos_token", ""), add_special_tokens=False)
        if len(bos) != 1 or tokenizer.encode("")[:1] != bos:
            return ids
        if ids[:2] == bos * 2:
            return ids[1:]
        return ids if ids[:1] == bos else bos + ids


def as_lists(prompt: object) -> Any:
    """Arrays and tensors of ids as (nested) lists; anything else as it is."""
    return np.asarray(prompt).tolist() if isinstance(prompt, np.ndarray | Tensor) else prompt


def is_prompt_list(prompt: object) -> bool:
    """Whether this is several prompts, rather than one made of ids or messages."""
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return isinstance(as_lists(prompt[0]), str | list | tuple)


def check_length(tokens: int, context_length: int) -> None:
    if tokens > context_length:
        raise PromptTooLongError(
            f"the prompt has {tokens} tokens, more than the model's context length of {context_length}; shorten it"
        )


def check_token_range(lowest: int, highest: int, vocab_size: int) -> None:
    if lowest < 0 or highest >= vocab_size:
        raise OutOfRangeError(
            f"token id {lowest if lowest < 0 else highest} is out of range: "
            f"this model's vocabulary has ids 0 to {vocab_size - 1}; use the model's own tokenizer"
        )
