"""From records to token ids, and which of them are to be predicted."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from einloom._errors import ArgumentError, CheckpointError, DataError, OutOfRangeError
from einloom._text.prompts import PromptEncoder, check_token_range
from einloom._training.chats import ChatLabeller
from einloom._training.labelled import LabelledIds, ids_after
from einloom._training.records import ChatRecord, PromptAndAnswer, Text, not_used, read_records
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
    remarks: list[str]  # each once, after the first place to which it applies

    @property
    def targets(self) -> int:
        return sum(int(np.count_nonzero(example.labels != IGNORED)) for example in self.examples)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(len(example.ids).to_bytes(8, "little") + example.ids.tobytes() + example.labels.tobytes())
        return digest.hexdigest()


def read_dataset(path: Path, prompts: PromptEncoder, max_length: int | None) -> Dataset:
    """All of the file is checked and tokenised here, so that nothing in it can stop a run later."""
    context = prompts.context_length
    limit = min(DEFAULT_MAX_LENGTH, context) if max_length is None else max_length
    if not 2 <= limit <= context:
        raise ArgumentError(f"--max-length must be from 2 to the model's context length of {context}, not {limit}")
    prompts.require_tokenizer()
    chats = ChatLabeller(prompts, limit)
    examples: list[Example] = []
    remarks: dict[str, str] = {}
    records = truncated = skipped = 0
    for place, record, unused_keys in read_records(path):
        found = [not_used(key) for key in unused_keys]
        kept, was_cut = [], False
        try:
            if isinstance(record, ChatRecord):
                sequences = chats.sequences(record, found)
            else:
                sequences = _sequences(record, prompts, limit)
            for sequence in sequences:
                check_token_range(min(sequence.ids, default=0), max(sequence.ids, default=0), prompts.vocab_size)
                was_cut |= sequence.goes_on or len(sequence.ids) > limit
                if example := _cut(sequence, limit):
                    kept.append(example)
        except (DataError, OutOfRangeError, CheckpointError) as error:
            raise DataError(f"{place}: {error}") from error
        for remark in found:
            remarks.setdefault(remark, place)
        examples += kept
        records += 1
        skipped += not kept
        truncated += bool(kept) and was_cut
    if not records:
        raise DataError(f"{path} has no records")
    if not examples:
        raise DataError(
            f"{path} has nothing to predict in the first {limit} tokens of any record; "
            "each needs some text, a completion or an assistant's message, and --max-length must reach it"
        )
    return Dataset(examples, limit, truncated, skipped, [f"{place}: {remark}" for remark, place in remarks.items()])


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


def _cut(sequence: LabelledIds, limit: int) -> Example | None:
    """Up to the last target within the limit. Nothing predicts the first token."""
    ids, labels = (np.array(part[:limit], np.int32) for part in (sequence.ids, sequence.labels))
    labels[:1] = IGNORED
    targets = np.flatnonzero(labels != IGNORED)
    return Example(ids[: targets[-1] + 1], labels[: targets[-1] + 1]) if len(targets) else None


def _sequences(record: Text | PromptAndAnswer, prompts: PromptEncoder, limit: int) -> Iterator[LabelledIds]:
    """A record is tokenised only a little past the limit, which shows that it is cut."""
    if isinstance(record, PromptAndAnswer):
        context, answer = _prompt_and_answer(record, prompts, limit + 1)
        answer = list(_ended(answer, prompts)) if record.completion else []
        yield LabelledIds(context + answer, [IGNORED] * len(context) + answer)
    elif record.text.strip():
        ids = _ended(prompts.text_ids(record.text, add_special_tokens=True), prompts)
        window = list(islice(ids, limit if record.whole_file else limit + 1))
        yield LabelledIds(window, window)
        # Windows of a whole file share a token, so that each token is predicted exactly once.
        while record.whole_file and (more := list(islice(ids, limit - 1))):
            window = window[-1:] + more
            yield LabelledIds(window, window)


def _prompt_and_answer(record: PromptAndAnswer, prompts: PromptEncoder, most: int) -> tuple[list[int], list[int]]:
    context = prompts.encode_text(record.prompt, add_special_tokens=True, limit=most)
    if len(context) == most:
        return context, []
    joint = prompts.encode_text(record.prompt + record.completion, add_special_tokens=True, limit=most)
    answer = ids_after(context, joint, record.completion, prompts.require_tokenizer(), most)
    if answer is not None:
        return context, answer
    # As where the tokenizer ends every text with EOS, the prompt too.
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(context, joint))))
    return joint[:shared], joint[shared:]


def _ended(ids: Iterable[int], prompts: PromptEncoder) -> Iterator[int]:
    last = None
    for last in ids:
        yield last
    if last not in prompts.stop_tokens.of_text:
        yield from prompts.stop_tokens.to_append(is_chat=False)
