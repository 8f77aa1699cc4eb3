"""Pairs of answers to one prompt, of which one is preferred."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from einloom._errors import DataError
from einloom._terminal.text import counted
from einloom._text.prompts import PromptEncoder
from einloom._training.data.advice import unknown_layout
from einloom._training.data.conversations import (
    CHAT_FIELDS,
    ChatRecord,
    GivenMessages,
    chat_record,
    said,
    take_question,
    take_system,
    take_template_inputs,
    take_turns,
)
from einloom._training.data.dataset import Dataset
from einloom._training.data.examples import Example, SupervisedReader, prompt_and_answer
from einloom._training.data.fields import Fields
from einloom._training.data.labelled import LabelledIds, shared_length
from einloom._training.data.reading import Findings, RecordReader, length_limit, read_all
from einloom._training.data.records import PromptAndAnswer
from einloom._training.data.source import DataSource
from einloom._training.data.stores import ExampleStore

_SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", "question", "instruction", "conversations", "messages")  # the first that a record has counts
_NEEDS = '"prompt", "chosen" and "rejected"'


class Preference(NamedTuple):
    chosen: Example
    rejected: Example


def read_preferences(source: DataSource, prompts: PromptEncoder, max_length: int | None) -> Dataset[Preference]:
    return read_all(source, _PreferenceReader(prompts, length_limit(max_length, prompts.context_length)))


class _PreferenceStore(ExampleStore[Preference]):
    def __init__(self, sides: ExampleStore[Example]) -> None:
        self._sides = sides

    def __len__(self) -> int:
        return len(self._sides) // 2

    def __getitem__(self, index: int) -> Preference:
        return Preference(self._sides[2 * index], self._sides[2 * index + 1])

    def append(self, example: Preference) -> None:
        for side in example:
            self._sides.append(side)

    def digest(self, example: Preference) -> bytes:
        return b"".join(map(self._sides.digest, example))

    def shown(self, example: Preference) -> Iterator[tuple[str, str]]:
        chosen, rejected = (list(self._sides.shown(side)) for side in example)
        for name, parts in zip(_SIDES, (chosen, rejected[1:] if rejected[0] == chosen[0] else rejected)):
            yield from ((name.upper() if mark.isupper() else mark, text) for mark, text in parts)

    def summary(self, examples: Sequence[Preference]) -> str:
        return f"{counted(len(examples), 'pair')} with {counted(sum(map(self.targets, examples)), 'token')} to score"

    def targets(self, example: Preference) -> int:
        return sum(map(self._sides.targets, example))


class _PreferenceReader(RecordReader[Preference]):
    fields = (*_SIDES, *_PROMPTS, "input", "history", *CHAT_FIELDS)

    def __init__(self, prompts: PromptEncoder, limit: int) -> None:
        self._prompts, self._sides = prompts, SupervisedReader(prompts, limit)
        super().__init__(_PreferenceStore(self._sides.store), limit)
        self.why_skipped = f"with an answer that does not start within {limit} tokens"
        self.why_empty = f"has no record whose answers both start within {limit} tokens; raise --max-length"

    def examples(self, fields: Fields, findings: Findings) -> Iterator[Preference]:
        if not fields.has_all(_SIDES):
            raise unknown_layout(fields, _NEEDS)
        prompt = _prompt_field(fields)
        if _is_chat(fields, prompt):
            sides = [self._sides.sequences(record, findings) for record in _chats(fields, prompt)]
        else:
            sides = [iter([sequence]) for sequence in self._texts(fields, prompt)]
        chosen, rejected = (list(self._sides.within_limit(side, findings)) for side in sides)
        if len(chosen) > 1 or len(rejected) > 1:
            raise DataError(
                "the chat template rewrites earlier turns, so an answer of several turns is no one sequence; "
                "let the two chats differ only in their last message"
            )
        if chosen and rejected:
            if chosen[0].ids.tobytes() == rejected[0].ids.tobytes():
                findings.remarks.append("the two answers have the same tokens, so the pair teaches nothing")
            yield Preference(chosen[0], rejected[0])

    def _texts(self, fields: Fields, prompt_field: str | None) -> list[LabelledIds]:
        answers, most = [fields.take_string(side) for side in _SIDES], self.max_length + 1
        if prompt_field:
            prompt = fields.take_string(prompt_field)
            parts = [prompt_and_answer(PromptAndAnswer(prompt, answer), self._prompts, most) for answer in answers]
            return [self._sides.answered(*part) for part in parts]
        # Each text keeps the tokens that it has whole, even where the two part ways inside a word.
        prompt = answers[0][: shared_length(*answers)].removesuffix(" ")
        if not prompt.strip():
            raise unknown_layout(fields, f"{_NEEDS}, or a start that the last two share")
        start, *wholes = (self._prompts.encode_text(text, True, limit=most) for text in (prompt, *answers))
        length = min(shared_length(start, whole) for whole in wholes)
        return [self._sides.answered(whole[:length], whole[length:]) for whole in wholes]


def _prompt_field(fields: Fields) -> str | None:
    named = [field for field in _PROMPTS if field in fields.named]
    fields.require_named(named)
    present = [field for field in named or _PROMPTS if field in fields]
    return next(filter(fields.is_filled, present), present[0] if present else None)


def _is_chat(fields: Fields, prompt: str | None) -> bool:
    has_messages = any(map(fields.holds_messages, ("prompt", *_SIDES)))
    return has_messages or prompt not in ("prompt", None) or (prompt is not None and fields.has_column("system"))


def _chats(fields: Fields, prompt_field: str | None) -> list[ChatRecord]:
    sides = [_answer_turns(fields, side) for side in _SIDES]
    if all(turns[0]["role"] != "assistant" for turns in sides):
        prompt, sides = _parted(fields, prompt_field, sides)
    elif prompt_field is None:
        prompt, sides = _parted(fields, None, sides)
    else:
        prompt = _prompt_turns(fields, prompt_field)
    for side, turns in zip(_SIDES, sides):
        if not any(turn["role"] == "assistant" for turn in turns):
            raise DataError(f"{fields.title(side)} has no assistant's message after the prompt")
    if not prompt:
        raise unknown_layout(fields, f"{_NEEDS}, or first messages that the last two share")
    prompt = take_system(fields, prompt) + prompt
    inputs = take_template_inputs(fields)
    return [chat_record(prompt + turns, len(prompt), *inputs) for turns in sides]


def _answer_turns(fields: Fields, side: str) -> GivenMessages:
    if not fields.holds_messages(side):
        return [said("assistant", fields.take_string(side))]
    if not (turns := take_turns(fields, side)):
        raise DataError(f"{fields.title(side)} has no messages")
    return turns


def _prompt_turns(fields: Fields, field: str) -> GivenMessages:
    if field in ("conversations", "messages") or fields.holds_messages(field):
        return take_turns(fields, field)
    return take_question(fields, field)


def _parted(
    fields: Fields, prompt_field: str | None, chats: list[GivenMessages]
) -> tuple[GivenMessages, list[GivenMessages]]:
    """The start that two whole chats share, and the rest of each. A prompt beside them only repeats it."""
    if prompt_field:
        fields.take(prompt_field)
    length = min(shared_length(*chats), *(len(turns) - 1 for turns in chats))
    return chats[0][:length], [turns[length:] for turns in chats]
