"""Pairs of answers to one prompt, of which one is preferred."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from einloom._errors import DataError
from einloom._terminal.text import counted
from einloom._text.prompts import PromptEncoder
from einloom._training.data.advice import unknown_layout
from einloom._training.data.conversations import (
    CHAT_FIELDS,
    PROMPT_FIELDS,
    ChatRecord,
    GivenMessages,
    chat_record,
    prompt_field_of,
    require_template,
    take_prompt,
    take_said,
    take_system,
    take_template_inputs,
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
_WAYS = {"a chat": ("question", *_SIDES), "plain text": ("prompt", *_SIDES)}
_SYSTEM = ("system", "developer")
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
    fields = (*_SIDES, *PROMPT_FIELDS, "input", "history", *CHAT_FIELDS)

    def __init__(self, prompts: PromptEncoder, limit: int) -> None:
        self._prompts, self._sides = prompts, SupervisedReader(prompts, limit)
        super().__init__(_PreferenceStore(self._sides.store), limit)
        self.why_skipped = f"with no answers, or one that does not start within {limit} tokens"
        self.why_empty = f"has no record whose answers both start within {limit} tokens; raise --max-length"

    def examples(self, fields: Fields, findings: Findings) -> Iterator[Preference]:
        if not fields.has_all(_SIDES):
            raise unknown_layout(fields, _NEEDS, _WAYS)
        prompt = prompt_field_of(fields)
        if not any(map(fields.is_filled, _SIDES)):
            fields.take(prompt or "")
            return
        if _is_chat(fields, prompt):
            if prompt in ("question", "instruction"):
                require_template(self._prompts.chat_template is not None, fields, prompt=prompt)
            sides = [self._sides.sequences(record, findings) for record in _chats(fields, prompt, findings)]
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
            raise unknown_layout(fields, f"{_NEEDS}, or a start that the last two share", _WAYS)
        start, *wholes = (self._prompts.encode_text(text, True, limit=most) for text in (prompt, *answers))
        length = min(shared_length(start, whole) for whole in wholes)
        return [self._sides.answered(whole[:length], whole[length:]) for whole in wholes]


def _is_chat(fields: Fields, prompt: str | None) -> bool:
    if any(map(fields.holds_messages, ("prompt", *_SIDES))):
        return True
    return fields.has_column("system") if prompt == "prompt" else prompt is not None


def _chats(fields: Fields, prompt_field: str | None, findings: Findings) -> list[ChatRecord]:
    sides = [take_said(fields, side, "assistant") for side in _SIDES]
    prompt = take_prompt(fields, prompt_field) if prompt_field else []
    if not prompt or _are_whole_chats(sides, prompt):
        length = max(min(shared_length(*sides), *(len(turns) - 1 for turns in sides)), 0)
        shared, sides = sides[0][:length], [turns[length:] for turns in sides]
        if not shared:
            raise unknown_layout(fields, f"{_NEEDS}, or first messages that the last two share", _WAYS)
        if prompt and prompt[0]["role"] in _SYSTEM and shared[0]["role"] not in _SYSTEM:
            shared.insert(0, prompt[0])
        if prompt_field and not {*map(_gist, prompt)} <= {*map(_gist, shared)}:
            findings.remarks.append(f"{fields.title(prompt_field)} is not used, as the two chats start otherwise")
        prompt = shared
    for side, turns in zip(_SIDES, sides):
        if not any(turn["role"] == "assistant" and turn.get("weight", 1) for turn in turns):
            raise DataError(f"{fields.title(side)} has no assistant's message to learn after the prompt")
    prompt = take_system(fields, prompt) + prompt
    inputs = take_template_inputs(fields, is_sharegpt=prompt_field == "conversations")
    return [chat_record(prompt + turns, len(prompt), *inputs) for turns in sides]


def _are_whole_chats(sides: list[GivenMessages], prompt: GivenMessages) -> bool:
    """So that the prompt beside them only says their start again."""
    have_questions = all(turns and turns[0]["role"] in (*_SYSTEM, "user") for turns in sides)
    return (have_questions and prompt[-1]["role"] == "user") or all(turns[: len(prompt)] == prompt for turns in sides)


def _gist(turn: dict[str, Any]) -> str:
    return str(turn.get("content")).strip()
