"""Reading a data file for a command, and saying what was in it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from einloom._terminal.text import counted, note

if TYPE_CHECKING:
    from einloom._training.examples import Dataset
    from einloom.models._language_model import LanguageModel

_MOST_REMARKS = 30


def load_dataset(path: Path, model: LanguageModel, max_length: int | None, now: str | None = None) -> Dataset:
    """`now` is the time that a chat template is told."""
    from einloom._training.examples import read_dataset

    prompts = model._prompts
    if prompts.chat_template is not None:
        prompts = replace(prompts, chat_template=replace(prompts.chat_template, now=now))
    data = read_dataset(path.expanduser(), prompts, max_length)
    for remark in data.remarks[:_MOST_REMARKS]:
        note(f"{remark}.")
    if more := data.remarks[_MOST_REMARKS:]:
        note(f"{path}: and {counted(len(more), 'more remark')} of this kind.")
    facts = [f"{counted(len(data.examples), 'example')} with {counted(data.targets, 'token')} to predict"]
    if data.truncated:
        facts.append(f"{counted(data.truncated, 'record')} cut at --max-length {data.max_length}")
    if data.skipped:
        facts.append(f"{counted(data.skipped, 'record')} skipped, with nothing to predict in {data.max_length} tokens")
    note(f"{path}: {'; '.join(facts)}.")
    return data
