"""Prompts for a model to answer, each with the record that a reward function judges the answer by."""

from __future__ import annotations

import hashlib
import pickle
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from einloom._errors import DataError
from einloom._terminal.text import counted
from einloom._text.messages import read_chat
from einloom._text.prompts import Prompt, PromptEncoder, PromptTooLongError
from einloom._text.tokenizer import Tokenizer
from einloom._training.data.advice import unknown_layout
from einloom._training.data.contents import content_of, is_json
from einloom._training.data.conversations import (
    CHAT_FIELDS,
    PROMPT_FIELDS,
    prompt_field_of,
    require_template,
    take_prompt,
    take_system,
    take_template_inputs,
)
from einloom._training.data.dataset import Dataset
from einloom._training.data.fields import Fields
from einloom._training.data.quoting import option
from einloom._training.data.reading import Findings, RecordReader, length_limit, read_all
from einloom._training.data.source import DataSource
from einloom._training.data.stores import ExampleStore, IntRows


class Task(NamedTuple):
    prompt: Prompt
    record: Mapping[Any, Any]  # as the user gave it
    place: str


def read_tasks(source: DataSource, prompts: PromptEncoder, max_length: int | None) -> Dataset[Task]:
    return read_all(source, _TaskReader(prompts, length_limit(max_length, prompts.context_length)))


class _TaskStore(ExampleStore[Task]):
    """A record of JSON's types is kept as bytes, several times smaller. Any other is kept as it is."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._ids = tokenizer, IntRows()
        self._shapes: list[Prompt] = []  # each prompt without its ids; equal neighbours are one object
        self._pickled, self._ends = bytearray(), array("q", [0])
        self._others: dict[int, Mapping[Any, Any]] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Task:
        place, record = pickle.loads(self._pickled[self._ends[index] : self._ends[index + 1]])
        prompt = replace(self._shapes[index], ids=self._ids[index].tolist())
        return Task(prompt, self._others.get(index, record), place)

    def append(self, example: Task) -> None:
        prompt, record, place = example
        if not (is_plain := is_json(record)):
            # A generator may fill one dict again and again.
            self._others[len(self)] = record.copy() if isinstance(record, dict) else record
        self._pickled += pickle.dumps((place, record if is_plain else None))
        self._ends.append(len(self._pickled))
        shape = replace(prompt, ids=[])
        self._shapes.append(self._shapes[-1] if self._shapes[-1:] == [shape] else shape)
        self._ids.append(prompt.ids)

    def digest(self, example: Task) -> bytes:
        return hashlib.sha256(ascii((example.prompt.ids, content_of(example.record))).encode()).digest()

    def shown(self, example: Task) -> Iterator[tuple[str, str]]:
        yield "prompt", self._tokenizer.decode(example.prompt.ids)

    def summary(self, examples: Sequence[Task]) -> str:
        return counted(len(examples), "prompt")


class _TaskReader(RecordReader[Task]):
    fields = (*PROMPT_FIELDS, "input", "history", *CHAT_FIELDS)
    field_of_bare_text = "prompt"

    def __init__(self, prompts: PromptEncoder, limit: int) -> None:
        super().__init__(_TaskStore(prompts.require_tokenizer()), limit)
        self._prompts, self._longest = prompts, min(limit, prompts.context_length - 1)
        self.why_skipped = f"with a prompt of over {self._longest} tokens"
        self.why_empty = f"has no prompt of at most {self._longest} tokens; raise --max-length, or shorten them"

    def examples(self, fields: Fields, findings: Findings) -> Iterator[Task]:
        field = prompt_field_of(fields)
        if field is None:
            raise unknown_layout(fields, '"prompt"', {"a chat": ("question",), "plain text": ("prompt",)})
        try:
            is_text = field == "prompt" and not fields.holds_messages(field)
            prompt = self._text(fields, findings) if is_text else self._chat(fields, field, findings)
        except PromptTooLongError:
            return
        if len(prompt.ids) <= self._longest:
            yield Task(prompt, fields.raw.given, fields.raw.place)

    def unused(self, fields: Fields) -> Iterable[str]:
        """The reward function may read any column."""
        return ()

    def _text(self, fields: Fields, findings: Findings) -> Prompt:
        for field in filter(fields.is_filled, CHAT_FIELDS):
            as_chat = option("question", fields.found.get("prompt", "prompt"))
            findings.remarks.append(f"{fields.title(field)} is no part of a plain prompt; for a chat, give {as_chat}")
        return self._prompts.encode(fields.take_string("prompt"))

    def _chat(self, fields: Fields, field: str, findings: Findings) -> Prompt:
        if field in ("question", "instruction"):
            require_template(self._prompts.chat_template is not None, fields, prompt=field)
        turns = take_prompt(fields, field)
        if field != "prompt" and turns and turns[-1]["role"] == "assistant":
            findings.remarks.append("the chat's last answer is left out of the prompt, for the model to give its own")
            turns.pop()
        if not turns:
            raise DataError(f"{fields.title(field)} has no message to answer")
        chat = read_chat(take_system(fields, turns) + turns, first=1)  # which numbers them as other methods do
        return self._prompts.encode(chat.messages, *take_template_inputs(fields, field == "conversations"))
