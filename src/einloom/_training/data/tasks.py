"""Prompts for a model to answer, each with the record that a reward function judges the answer by."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from einloom._errors import DataError
from einloom._terminal.text import counted
from einloom._text.prompts import Prompt, PromptEncoder, PromptTooLongError
from einloom._text.tokenizer import Tokenizer
from einloom._training.data.advice import unknown_layout
from einloom._training.data.conversations import (
    CHAT_FIELDS,
    take_question,
    take_system,
    take_template_inputs,
    take_turns,
)
from einloom._training.data.dataset import Dataset
from einloom._training.data.fields import Fields
from einloom._training.data.reading import Findings, RecordReader, length_limit, read_all
from einloom._training.data.source import DataSource
from einloom._training.data.stores import ExampleStore

_PROMPTS = ("prompt", "messages", "conversations", "instruction", "question")  # the first that a record has counts


class Task(NamedTuple):
    prompt: Prompt
    record: Mapping[Any, Any]  # as the user gave it
    place: str


def read_tasks(source: DataSource, prompts: PromptEncoder, max_length: int | None) -> Dataset[Task]:
    return read_all(source, _TaskReader(prompts, length_limit(max_length, prompts.context_length)))


class _TaskStore(ExampleStore[Task]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tasks: list[Task] = []

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, index: int) -> Task:
        return self._tasks[index]

    def append(self, example: Task) -> None:
        self._tasks.append(example)

    def digest(self, example: Task) -> bytes:
        return hashlib.sha256(repr((example.prompt.ids, example.record)).encode()).digest()

    def shown(self, example: Task) -> Iterator[tuple[str, str]]:
        yield "prompt", self._tokenizer.decode(example.prompt.ids)

    def summary(self, examples: Sequence[Task]) -> str:
        return counted(len(examples), "prompt")


class _TaskReader(RecordReader[Task]):
    fields = (*_PROMPTS, "input", "history", *CHAT_FIELDS)

    def __init__(self, prompts: PromptEncoder, limit: int) -> None:
        super().__init__(_TaskStore(prompts.require_tokenizer()), limit)
        self._prompts, self._longest = prompts, min(limit, prompts.context_length - 1)
        self.why_skipped = f"with a prompt of over {self._longest} tokens"
        self.why_empty = f"has no prompt of at most {self._longest} tokens; raise --max-length, or shorten them"

    def examples(self, fields: Fields, findings: Findings) -> Iterator[Task]:
        try:
            prompt = self._prompt(fields, findings)
        except PromptTooLongError:
            return
        if len(prompt.ids) <= self._longest:
            yield Task(prompt, fields.raw.given, fields.raw.place)

    def unused(self, fields: Fields) -> Iterable[str]:
        """The reward function may read any column."""
        return ()

    def _prompt(self, fields: Fields, findings: Findings) -> Prompt:
        named = [field for field in _PROMPTS if field in fields.named]
        present = [field for field in named or _PROMPTS if field in fields]
        if not present:
            raise unknown_layout(fields, '"prompt"')
        field = next(filter(fields.is_filled, present), present[0])
        if field in ("messages", "conversations") or fields.holds_messages(field):
            turns = take_turns(fields, field)
        elif field == "prompt":
            return self._prompts.encode(fields.take_string(field))
        else:
            turns = take_question(fields, field)
        if not turns:
            raise DataError(f"{fields.title(field)} has no messages")
        return self._prompts.encode(take_system(fields, turns) + turns, *take_template_inputs(fields))
