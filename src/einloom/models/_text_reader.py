"""How a model that reads whole texts turns one, or a pair, into token ids: its prompts, template and limit."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import takewhile
from typing import Literal, TypeVar

from einloom._errors import ArgumentError, CheckpointError, DataError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._text.chat_template import ChatTemplate, read_chat_template
from einloom._text.messages import Chat, Message
from einloom._text.tokenizer import Tokenizer, require_unicode
from einloom._text.tokenizer_files import declared_special_tokens, gives_token_types, read_preset
from einloom._text.truncation import CutText, Truncator

TextOrPair = str | tuple[str, str]
T = TypeVar("T")

_BUILT_IN_PROMPTS = ("query", "document")
_NO_LIMIT = 1e30  # as a tokenizer stores it
# For each of the library's tasks: what its first module reads from the model, and the name under which it hands it on.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}


class TextReader:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, positions: int, task: str | None) -> None:
        """`task` is sentence-transformers' name for what the model does. Without one, its files are ignored."""
        encoder, self._whole = (
            checkpoint.settings(name) if task else Settings({}, checkpoint.source)
            for name in (file_names.SENTENCE_ENCODER, file_names.SENTENCE_MODEL)
        )
        if task:
            _check_encoder(encoder, task)
        self.max_length = min(_read_max_length(checkpoint, encoder), positions)
        self._tokenizer, self._gives_types = tokenizer, gives_token_types(checkpoint)
        self._special_ids = set(map(tokenizer._id_of, declared_special_tokens(checkpoint)))
        self._chats = _ChatFrame.read(checkpoint, encoder)
        keeps, lowers_case = _read_kept_side(checkpoint), encoder.flag("do_lower_case", False)
        self._truncator_to = partial(Truncator, tokenizer, keeps=keeps, lowers_case=lowers_case, frames=not self._chats)
        self._truncator = self._truncator_to(self.max_length)
        self._closing_ids = lru_cache(maxsize=64)(self._find_closing_ids)
        self.prompt(None)

    def cutting_at(self, max_length: int) -> TextReader:
        """The same with a lower limit."""
        reader = copy.copy(self)
        reader.max_length, reader._truncator = max_length, self._truncator_to(max_length)
        return reader

    def prompt(self, name: str | None) -> str:
        """The checkpoint's default, without a name."""
        prompts = self._whole.section("prompts")
        names = list(dict.fromkeys([*prompts.values, *_BUILT_IN_PROMPTS]))
        if name is None:
            if "default_prompt_name" not in self._whole:
                return ""
            name = self._whole.text("default_prompt_name")
        elif name not in names:
            raise ArgumentError(f"this model has no prompt called {name!r:.80}; choose among {', '.join(names):.400}")
        return prompts.text(name, "" if name in names else None)

    def prompt_tokens(self, prompt: str) -> int:
        """How many of a text's first tokens count as the prompt's. None do in a chat."""
        if not prompt or self._chats:
            return 0
        ids = self._truncator(prompt).ids
        return len(ids) - (ids[-1] in self._special_ids)

    def require_pairs(self) -> None:
        if self._chats:
            self._chats.require_pairs()

    def __call__(self, text: TextOrPair, prompt: str = "") -> CutText:
        if self._chats:
            return self._as_chat(self._chats, text, prompt)
        if isinstance(text, str):
            return self._truncator(prompt + text)
        pair = self._truncator.pair(prompt + text[0], text[1])
        return pair if self._gives_types else pair._replace(types=None)

    def _as_chat(self, chats: _ChatFrame, text: TextOrPair, prompt: str) -> CutText:
        """A chat that is cut still ends as its template does, since the model's answer is read there."""
        ids, was_cut, _ = self._truncator(chats.render(text, prompt))
        if len(ids) == self.max_length and (closing := self._closing_ids(isinstance(text, str), prompt)):
            ids = [*ids[: -len(closing)], *closing][-self.max_length :]
        return CutText(ids, was_cut)

    def _find_closing_ids(self, is_single: bool, prompt: str) -> list[int]:
        """Those in which the chats of two different texts both end."""
        assert self._chats is not None
        samples = (self._chats.render(text if is_single else (text, text), prompt) for text in ("0", "1 2 3 4"))
        first, second = (self._tokenizer.encode(sample, add_special_tokens=False)[::-1] for sample in samples)
        shared = [token for token, _ in takewhile(lambda both: both[0] == both[1], zip(first, second))]
        return shared[::-1] if len(shared) < min(len(first), len(second)) else []


def read_each(texts: Iterable[T], read: Callable[[T], CutText], place_of: Callable[[int], str]) -> Iterator[CutText]:
    """An error names a text by its place."""
    for index, text in enumerate(texts):
        try:
            yield read(text)
        except DataError as error:
            raise DataError(f"{place_of(index)}: {error}") from error


class _ChatFrame:
    """A text is a user's message, a pair is a "query" and a "document", and a prompt is the system's."""

    def __init__(self, template: ChatTemplate, has_parts: bool, opens_answer: bool) -> None:
        self._template, self._has_parts, self._opens_answer = template, has_parts, opens_answer

    @classmethod
    def read(cls, checkpoint: Checkpoint, encoder: Settings) -> _ChatFrame | None:
        modalities = encoder.section("modality_config")
        if "message" not in modalities:
            return None
        if (template := read_chat_template(checkpoint)) is None:
            modalities.unsupported("message", "the checkpoint has no chat template")
        message, options = modalities.section("message"), encoder.section("processing_kwargs").section("chat_template")
        message.allow_only("format", "flat", "structured")
        return cls(template, message.text("format") == "structured", options.flag("add_generation_prompt", False))

    def render(self, text: TextOrPair, prompt: str) -> str:
        by_role = {"user": text} if isinstance(text, str) else dict(zip(("query", "document"), text))
        messages: list[Message] = []
        for role, content in ({"system": prompt, **by_role} if prompt else by_role).items():
            require_unicode(content)
            messages.append(
                {"role": role, "content": [{"type": "text", "text": content}] if self._has_parts else content}
            )
        return self._template.render(Chat(messages), self._opens_answer)

    def require_pairs(self) -> None:
        """A template that knows neither role would give every document the same score."""
        marks = "\ue000", "\ue001"
        if not all(mark in self.render(marks, "") for mark in marks):
            raise CheckpointError(
                f'the chat template in {self._template.origin} drops the roles "query" and "document"'
            )


def _check_encoder(encoder: Settings, task: str) -> None:
    read, handed_on = _OUTPUTS[task]
    encoder.allow_only("transformer_task", task)
    encoder.allow_only("module_output_name", handed_on)
    encoder.allow_only("tokenizer_name_or_path")
    for key in ("processor_kwargs", "tokenizer_args", "config_args", "config_kwargs"):
        encoder.allow_only(key, {})
    of_chats = ({"chat_template": {"add_generation_prompt": flag}} for flag in (False, True))
    encoder.allow_only("processing_kwargs", {}, *of_chats)
    for modality in ("text", "message"):
        section = encoder.section("modality_config").section(modality)
        section.allow_only("method", "forward")
        section.allow_only("method_output_name", read)


def _read_max_length(checkpoint: Checkpoint, encoder: Settings) -> int:
    if "max_seq_length" in encoder:
        return encoder.size("max_seq_length")
    tokenizer = checkpoint.settings(file_names.TOKENIZER_CONFIG)
    return int(tokenizer.number("model_max_length" if "model_max_length" in tokenizer.values else "max_len", _NO_LIMIT))


def _read_kept_side(checkpoint: Checkpoint) -> Literal["start", "end"]:
    tokenizer = checkpoint.settings(file_names.TOKENIZER_CONFIG)
    tokenizer.allow_only("truncation_side", "left", "right")
    preset = read_preset(checkpoint, "truncation").text("direction", "right").lower()
    return "end" if tokenizer.text("truncation_side", preset) == "left" else "start"
