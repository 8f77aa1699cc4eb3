"""From a prompt in any of its forms to token ids that the model can take."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, takewhile
from numbers import Integral
from typing import Any

import numpy as np

from einloom._errors import DataError, OutOfRangeError, warn
from einloom._records import record
from einloom._tensor.tensor import Tensor
from einloom._text.answer_formats import AnswerForm
from einloom._text.chat_template import ChatTemplate
from einloom._text.dialects import in_dialect
from einloom._text.dropped import dropped_parts
from einloom._text.format_detection import answer_form
from einloom._text.literal_text import LiteralText, Rendered
from einloom._text.messages import Chat, is_message, read_chat
from einloom._text.stop_tokens import StopTokens
from einloom._text.tokenizer import Tokenizer, require_tokenizer
from einloom._text.tool_choice import read_tools

_FORMS = 'a string, a list of {"role", "content"} messages or a list of integer token ids'
_COUNTED_EXCESS = 10_000  # a prompt is tokenised this far past the context, to say how long it is
MODELS_LIMIT = "the model's context length"
_CHARACTERS_PER_TOKEN, _LEAST_CHAT_CHARACTERS = 64, 1_000_000


class PromptTooLongError(DataError):
    """A prompt has more tokens than the model's context."""


@record
class Prompt:
    ids: list[int]
    is_chat: bool
    form: AnswerForm | None = None  # of a chat's answer
    begins_answer: bool = False  # a chat's ids end with the answer's first words

    @property
    def preceding(self) -> Sequence[int]:
        """What the answer continues, and so keeps a leading space after. A chat's answer is a text of its own."""
        return () if self.is_chat and not self.begins_answer else self.ids


@record
class PromptEncoder:
    tokenizer: Tokenizer | None
    chat_template: ChatTemplate | None
    special_tokens: Mapping[str, str]
    stop_tokens: StopTokens
    vocab_size: int
    context_length: int
    limit_name: str = MODELS_LIMIT  # what messages call `context_length`

    def encode(
        self,
        prompt: object,
        tools: object = None,
        template_args: object = None,
        allow_special: bool = False,
        model_wrote_answers: bool = False,
        tool_choice: object = "auto",
    ) -> Prompt:
        prompt = as_lists(prompt)
        is_chat = isinstance(prompt, list | tuple) and bool(prompt) and is_message(prompt[0])
        if not is_chat and any(isinstance(given, np.ndarray) or given for given in (tools, template_args)):
            raise DataError("tools and template_args go to the chat template, so the prompt must be a list of messages")
        form = None
        if not is_chat:
            read_tools(None, tool_choice)  # which refuses a choice that needs tools
        if isinstance(prompt, str):
            ids = self.encode_text(prompt, add_special_tokens=True, limit=self.context_length + _COUNTED_EXCESS)
        elif not isinstance(prompt, list | tuple):
            raise DataError(f"a prompt is {_FORMS}, not {type(prompt).__name__}")
        elif is_chat:
            self._check_count(prompt)
            given = read_chat(prompt, tools, template_args)
            functions, choice = read_tools(given.tools, tool_choice)
            chat = in_dialect(given, self.require_chat_template())
            text = self.render_prompt(chat)
            ids = self._encode_chat(chat, text, allow_special, model_wrote_answers)
            form = answer_form(self.require_chat_template(), chat, text, functions, choice)
        elif all(map(is_token_id, prompt)):
            ids = [int(token) for token in prompt]
        else:
            raise DataError(f"a prompt is {_FORMS}, not {prompt!r:.80}")

        if not ids:
            raise DataError("the prompt is empty; give at least one token to continue from")
        is_cut = len(ids) >= self.context_length + _COUNTED_EXCESS
        check_length(len(ids), self.context_length, is_cut, self.limit_name)
        check_token_range(min(ids), max(ids), self.vocab_size)
        return Prompt(ids, is_chat, form)

    def with_answer_begun(self, prompt: Prompt, words: str) -> Prompt:
        """A chat's prompt, after which the model has written these words of its content."""
        assert prompt.form is not None
        form, reasoning = prompt.form, prompt.form.reasoning
        markers = (reasoning.closer if form.in_reasoning else "") + reasoning.content_opener if reasoning else ""
        begun = self.require_tokenizer()._ids(markers + words, add_special_tokens=False)
        ids = [*prompt.ids, *islice(begun, self.context_length)]
        check_length(len(ids), self.context_length, len(ids) - len(prompt.ids) == self.context_length, self.limit_name)
        check_token_range(min(ids), max(ids), self.vocab_size)
        form = replace(form, in_reasoning=False, may_reason=False, response_template=None)
        return Prompt(ids, is_chat=True, form=form, begins_answer=True)

    def require_tokenizer(self) -> Tokenizer:
        return require_tokenizer(self.tokenizer)

    def require_chat_template(self) -> ChatTemplate:
        self.require_tokenizer()
        if self.chat_template is None:
            raise DataError("this model has no chat template; give it plain text, or use an instruction-tuned model")
        return self.chat_template

    @cached_property
    def literal_text(self) -> LiteralText:
        return LiteralText(self.require_tokenizer(), self.require_chat_template(), self.stop_tokens.of_chat)

    def render_prompt(self, chat: Chat) -> str:
        """One that is plainly too long is refused before the template sees it."""
        self._check_count(chat.messages)
        limit = max(_LEAST_CHAT_CHARACTERS, _CHARACTERS_PER_TOKEN * self.context_length)
        if _characters([chat.messages, chat.tools, chat.template_args]) > limit:
            raise PromptTooLongError(
                f"the chat has over {limit:,} characters, too many for {self.limit_name} of "
                f"{self.context_length}; shorten it"
            )
        return self.require_chat_template().render(chat)

    def encode_text(self, text: str, add_special_tokens: bool, limit: int | None = None) -> list[int]:
        """The first `limit` ids."""
        return list(islice(self.text_ids(text, add_special_tokens), limit))

    def text_ids(self, text: str, add_special_tokens: bool) -> Iterator[int]:
        return self._with_one_bos(self.require_tokenizer()._ids(text, add_special_tokens))

    def ids_of_pieces(self, pieces: Iterator[str]) -> Iterator[int]:
        """`text_ids` with the special tokens, for a text that is too long to hold."""
        return self._with_one_bos(self.require_tokenizer()._ids_of_pieces(pieces))

    def encode_rendered(self, rendered: Rendered) -> list[int]:
        if not rendered.literal:
            return self.encode_text(rendered.text, add_special_tokens=False)
        return list(self._with_one_bos(iter(self.literal_text.ids(rendered))))

    def _encode_chat(self, chat: Chat, text: str, allow_special: bool, model_wrote_answers: bool) -> list[int]:
        ids = self.encode_text(text, add_special_tokens=False, limit=self.context_length + _COUNTED_EXCESS)
        if len(ids) > self.context_length:
            return ids
        if dropped := dropped_parts(chat, self.require_chat_template(), text):
            warn(f"the model's chat template leaves {' and '.join(dropped)} out of the prompt")
        rendered = Rendered(text) if allow_special else self.literal_text.located(chat, text, model_wrote_answers)
        return self.encode_rendered(rendered) if rendered.literal else ids

    def _check_count(self, messages: Sequence[object]) -> None:
        if len(messages) > self.context_length:
            raise PromptTooLongError(
                f"the chat has {len(messages):,} messages, more than {self.limit_name} of "
                f"{self.context_length} tokens; shorten it"
            )

    def _with_one_bos(self, ids: Iterator[int]) -> Iterator[int]:
        """Where the tokenizer starts texts with BOS there is exactly one, whether or not the text spells it out."""
        if self._bos is None:
            return ids
        start = list(islice(ids, 2))
        spelled = len(list(takewhile(lambda token: token == self._bos, start)))
        return chain([self._bos], start[spelled:], ids)

    @cached_property
    def _bos(self) -> int | None:
        tokenizer = self.require_tokenizer()
        bos = tokenizer.encode(self.special_tokens.get("bos_token", ""), add_special_tokens=False)
        return bos[0] if len(bos) == 1 and tokenizer.encode("")[:1] == bos else None


def _characters(value: object) -> int:
    """In all the strings of a JSON value. Any other item counts as one."""
    if isinstance(value, Mapping):
        return sum(len(key) + _characters(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return 1 + sum(map(_characters, value))
    return 1 + len(value) if isinstance(value, str) else 1


def as_lists(prompt: object) -> Any:
    """Arrays and tensors of ids as (nested) lists; anything else as it is."""
    return np.asarray(prompt).tolist() if isinstance(prompt, np.ndarray | Tensor) else prompt


def is_token_id(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_prompt_list(prompt: object) -> bool:
    """Whether this is several prompts, rather than one made of ids or messages."""
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return isinstance(as_lists(prompt[0]), str | list | tuple)


def check_length(tokens: int, context_length: int, at_least: bool = False, limit_name: str = MODELS_LIMIT) -> None:
    if tokens > context_length:
        count = f"at least {tokens}" if at_least else tokens
        raise PromptTooLongError(
            f"the prompt has {count} tokens, more than {limit_name} of {context_length}; shorten it"
        )


def check_token_range(lowest: int, highest: int, vocab_size: int) -> None:
    if lowest < 0 or highest >= vocab_size:
        raise OutOfRangeError(
            f"token id {lowest if lowest < 0 else highest} is out of range: "
            f"this model's vocabulary has ids 0 to {vocab_size - 1}; use the model's own tokenizer"
        )
