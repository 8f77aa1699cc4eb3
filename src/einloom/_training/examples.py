"""From records to token ids, and which of them are to be predicted."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from einloom._engine.generator import Generator
from einloom._errors import ArgumentError, DataError, OutOfRangeError
from einloom._text.prompts import check_token_range
from einloom._training.records import Chat, PromptAndAnswer, Record, read_records
from einloom._training.step import IGNORED, Batch, make_batch

DEFAULT_MAX_LENGTH = 1024


class Example(NamedTuple):
    ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # the ids, or IGNORED


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    max_length: int
    truncated: int
    skipped: int

    @property
    def targets(self) -> int:
        return sum(int(np.count_nonzero(example.labels != IGNORED)) for example in self.examples)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(len(example.ids).to_bytes(8, "little") + example.ids.tobytes() + example.labels.tobytes())
        return digest.hexdigest()


def read_dataset(path: Path, generator: Generator, max_length: int | None) -> Dataset:
    """All of the file is checked and tokenised here, so that nothing in it can stop a run later."""
    context = generator.prompts.context_length
    limit = min(DEFAULT_MAX_LENGTH, context) if max_length is None else max_length
    if not 2 <= limit <= context:
        raise ArgumentError(f"--max-length must be from 2 to the model's context length of {context}, not {limit}")
    encoder, examples = _ExampleMaker(generator, limit), []
    records = truncated = skipped = 0
    for place, record in read_records(path):
        try:
            sequences = list(encoder.sequences(record))
            for ids, _ in sequences:
                check_token_range(min(ids, default=0), max(ids, default=0), generator.prompts.vocab_size)
        except (DataError, OutOfRangeError) as error:
            raise DataError(f"{place}: {error}") from error
        kept = [example for sequence in sequences if (example := _cut(sequence, limit))]
        examples += kept
        records += 1
        skipped += not kept
        truncated += bool(kept) and any(len(ids) > limit for ids, _ in sequences)
    if not records:
        raise DataError(f"{path} has no records")
    if not examples:
        raise DataError(
            f"{path} has nothing to predict in the first {limit} tokens of any record; "
            "each needs some text, a completion or an assistant's message, and --max-length must reach it"
        )
    return Dataset(examples, limit, truncated, skipped)


def batches(examples: Sequence[Example], size: int) -> Iterator[Batch]:
    """Examples of like length go together, for less padding."""
    ordered = sorted(examples, key=lambda example: len(example.ids))
    for start in range(0, len(ordered), size):
        rows = ordered[start : start + size]
        shape = len(rows), len(rows[-1].ids)
        ids, labels = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
        for row, example in enumerate(rows):
            ids[row, : len(example.ids)], labels[row, : len(example.ids)] = example
        yield make_batch(ids, labels)


_Sequence = tuple[list[int], list[int]]  # ids and labels


def _cut(sequence: _Sequence, limit: int) -> Example | None:
    """Up to the last target within the limit. Nothing predicts the first token."""
    ids, labels = (np.array(part[:limit], np.int32) for part in sequence)
    labels[:1] = IGNORED
    targets = np.flatnonzero(labels != IGNORED)
    return Example(ids[: targets[-1] + 1], labels[: targets[-1] + 1]) if len(targets) else None


class _ExampleMaker:
    def __init__(self, generator: Generator, limit: int) -> None:
        self._prompts, self._eos_ids, self._limit = generator.prompts, generator.eos_ids, limit
        self._tokenizer = generator.prompts.require_tokenizer()
        own = self._tokenizer.encode(generator.prompts.special_tokens.get("eos_token", ""), add_special_tokens=False)
        self._ending = own if len(own) == 1 and own[0] in self._eos_ids else sorted(self._eos_ids)[:1]

    def sequences(self, record: Record) -> Iterator[_Sequence]:
        if isinstance(record, Chat):
            yield from self._chat(record)
        elif isinstance(record, PromptAndAnswer):
            context, answer = self._continued(record.prompt, record.prompt + record.completion, is_chat=False)
            answer = self._ended(answer) if record.completion else []
            yield context + answer, [IGNORED] * len(context) + answer
        elif record.text.strip():
            ids = self._ended(self._prompts.encode_text(record.text, add_special_tokens=True))
            # Windows of a whole file share a token, so that each token is predicted exactly once.
            starts = range(0, len(ids), self._limit - 1)
            for window in [ids[start : start + self._limit] for start in starts] if record.whole_file else [ids]:
                yield window, window

    def _ended(self, ids: list[int]) -> list[int]:
        return ids if ids and ids[-1] in self._eos_ids else ids + self._ending

    def _chat(self, chat: Chat) -> Iterator[_Sequence]:
        """One sequence, unless the template rewrites earlier turns: each answer is learnt after its real prompt."""
        template = self._prompts.require_chat_template()
        ids: list[int] = []
        labels: list[int] = []
        for number, message in enumerate(chat.messages):
            if message["role"] != "assistant" or number < max(chat.first_learned, 1):
                continue
            prompt = template.render(chat.messages[:number])
            whole = template.render(chat.messages[: number + 1], add_generation_prompt=False)
            context, answer = self._continued(prompt, whole, is_chat=True)
            # What follows the end of a turn, such as a line break, is the template's and not the assistant's.
            del answer[max((i + 1 for i, token in enumerate(answer) if token in self._eos_ids), default=len(answer)) :]
            if context[: len(ids)] != ids:
                yield ids, labels
                labels = []
            ids, labels = context + answer, labels + [IGNORED] * (len(context) - len(labels)) + answer
        yield ids, labels

    def _continued(self, prompt: str, whole: str, is_chat: bool) -> tuple[list[int], list[int]]:
        """The tokens of `whole`, in two parts. The first are those that generating from `prompt` would start with."""
        context, joint = (self._prompts.encode_text(text, add_special_tokens=not is_chat) for text in (prompt, whole))
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(context, joint))))
        if shared < len(context) and whole.startswith(prompt):
            # One token straddles the two parts.
            answer = self._tokenizer.encode(whole[len(prompt) :], add_special_tokens=False)
            if self._tokenizer.decode(context + answer) == self._tokenizer.decode(joint):
                return context, answer
        return joint[:shared], joint[shared:]
