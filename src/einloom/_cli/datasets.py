"""Reading a data file for a command, and saying what was in it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from einloom._cli.terminal import counted, note

if TYPE_CHECKING:
    from einloom._training.examples import Dataset
    from einloom.models._language_model import LanguageModel


def load_dataset(path: Path, model: LanguageModel, max_length: int | None) -> Dataset:
    from einloom._training.examples import read_dataset

    data = read_dataset(path.expanduser(), model._generator, max_length)
    facts = [f"{counted(len(data.examples), 'example')} with {counted(data.targets, 'token')} to predict"]
    if data.truncated:
        facts.append(f"{counted(data.truncated, 'record')} cut at --max-length {data.max_length}")
    if data.skipped:
        facts.append(f"{counted(data.skipped, 'record')} skipped, with nothing to predict in {data.max_length} tokens")
    note(f"{path}: {'; '.join(facts)}.")
    return data
