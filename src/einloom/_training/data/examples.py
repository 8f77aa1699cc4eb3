"""From records to token ids, and which of them are to be predicted."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from einloom._terminal.text import counted
from einloom._text.prompts import PromptEncoder, check_token_range
from einloom._text.tokenizer import Tokenizer
from einloom._training.data.chats.labeller import ChatLabeller
from einloom._training.data.conversations import ChatRecord
from einloom._training.data.dataset import Dataset
from einloom._training.data.fields import Fields
from einloom._training.data.labelled import IGNORED, LabelledIds, ids_after, shared_length
from einloom._training.data.raw import PlainText
from einloom._training.data.reading import Findings, RecordReader, length_limit, not_used, read_all
from einloom._training.data.records import SUPERVISED_FIELDS, PromptAndAnswer, Record, take_record, way_to_use
from einloom._training.data.source import DataSource
from einloom._training.data.stores import ExampleStore, IntRows


class Example(NamedTuple):
    ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # the ids, or IGNORED


def read_dataset(source: DataSource, prompts: PromptEncoder, max_length: int | None) -> Dataset[Example]:
    return read_all(source, SupervisedReader(prompts, length_limit(max_length, prompts.context_length)))


class LabelledStore(ExampleStore[Example]):
    """An id that is not learnt is kept as its complement, so that labels take no room."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._rows, self._tokenizer = IntRows(), tokenizer

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        row = self._rows[index]
        return Example(np.maximum(row, ~row), np.where(row < 0, np.int32(IGNORED), row))

    def append(self, example: Example) -> None:
        self._rows.append(np.where(example.labels == IGNORED, ~example.ids, example.ids))

    def digest(self, example: Example) -> bytes:
        return len(example.ids).to_bytes(8, "little") + example.ids.tobytes() + example.labels.tobytes()

    def shown(self, example: Example) -> Iterator[tuple[str, str]]:
        end, before = 0, ""
        for is_learnt, run in groupby(example.labels != IGNORED):
            end += len(list(run))
            # From the start each time, since a token's text depends on those before it.
            text = self._tokenizer.decode(example.ids[:end])
            yield "LEARNT" if is_learnt else "given", text[shared_length(before, text) :]
            before = text

    def summary(self, examples: Sequence[Example]) -> str:
        targets = sum(map(self.targets, examples))
        return f"{counted(len(examples), 'example')} with {counted(targets, 'token')} to predict"

    def targets(self, example: Example) -> int:
        return int(np.count_nonzero(example.labels != IGNORED))


class SupervisedReader(RecordReader[Example]):
    fields = SUPERVISED_FIELDS
    takes_plain_text = True

    def __init__(self, prompts: PromptEncoder, limit: int) -> None:
        super().__init__(LabelledStore(prompts.require_tokenizer()), limit)
        self._prompts, self._chats = prompts, ChatLabeller(prompts, limit)
        self.why_skipped = f"with nothing to predict in {limit} tokens"
        self.why_empty = (
            f"has nothing to predict in the first {limit} tokens of any record; "
            "each needs some text, a completion or an assistant's message, and --max-length must reach it"
        )

    def examples(self, fields: Fields, findings: Findings) -> Iterator[Example]:
        record = take_record(fields, has_template=self._prompts.chat_template is not None)
        return self.within_limit(self.sequences(record, findings), findings)

    def unused(self, fields: Fields) -> Iterable[str]:
        return (not_used(key) + way_to_use(key, fields) for key in fields.unused())

    def windows(self, text: PlainText) -> Iterator[Example]:
        return self.within_limit(self._windows(text.pieces), Findings())

    def within_limit(self, sequences: Iterable[LabelledIds], findings: Findings) -> Iterator[Example]:
        for sequence in sequences:
            check_token_range(min(sequence.ids, default=0), max(sequence.ids, default=0), self._prompts.vocab_size)
            findings.was_cut |= sequence.goes_on or len(sequence.ids) > self.max_length
            if example := _cut(sequence, self.max_length):
                yield example

    def sequences(self, record: Record, findings: Findings) -> Iterator[LabelledIds]:
        """A record is tokenised only a little past the limit, which shows that it is cut."""
        prompts, most = self._prompts, self.max_length + 1
        if isinstance(record, ChatRecord):
            yield from self._chats.sequences(record, findings.remarks)
        elif isinstance(record, PromptAndAnswer):
            if record.completion:
                yield self.answered(*prompt_and_answer(record, prompts, most))
        elif record.strip():
            ids = list(islice(_ended(prompts.text_ids(record, add_special_tokens=True), prompts), most))
            yield LabelledIds(ids, ids)

    def answered(self, context: list[int], answer: list[int]) -> LabelledIds:
        answer = list(_ended(answer, self._prompts))
        return LabelledIds(context + answer, [IGNORED] * len(context) + answer)

    def _windows(self, pieces: Iterator[str]) -> Iterator[LabelledIds]:
        """They share a token, so that each token is predicted exactly once."""
        start = []
        for piece in pieces:
            start.append(piece)
            if piece.strip():
                break
        else:
            return
        ids = _ended(self._prompts.ids_of_pieces(chain(start, pieces)), self._prompts)
        window = list(islice(ids, 1))
        while more := list(islice(ids, self.max_length - 1)):
            window = window[-1:] + more
            yield LabelledIds(window, window)


def _cut(sequence: LabelledIds, limit: int) -> Example | None:
    """Up to the last target within the limit. Nothing predicts the first token."""
    ids, labels = (np.array(part[:limit], np.int32) for part in (sequence.ids, sequence.labels))
    labels[:1] = IGNORED
    targets = np.flatnonzero(labels != IGNORED)
    return Example(ids[: targets[-1] + 1], labels[: targets[-1] + 1]) if len(targets) else None


def prompt_and_answer(record: PromptAndAnswer, prompts: PromptEncoder, most: int) -> tuple[list[int], list[int]]:
    context = prompts.encode_text(record.prompt, add_special_tokens=True, limit=most)
    if len(context) == most:
        return context, []
    joint = prompts.encode_text(record.prompt + record.completion, add_special_tokens=True, limit=most)
    answer = ids_after(context, joint, record.completion, prompts.require_tokenizer(), most)
    if answer is not None:
        return context, answer
    # As where the tokenizer ends every text with EOS, the prompt too.
    shared = shared_length(context, joint)
    return joint[:shared], joint[shared:]


def _ended(ids: Iterable[int], prompts: PromptEncoder) -> Iterator[int]:
    last = None
    for last in ids:
        yield last
    if last not in prompts.stop_tokens.of_text:
        yield from prompts.stop_tokens.to_append(is_chat=False)
