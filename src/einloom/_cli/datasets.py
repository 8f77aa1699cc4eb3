"""Reading a data file for a command, and saying what was in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from einloom._terminal.text import note

if TYPE_CHECKING:
    from einloom._training.data.dataset import Dataset
    from einloom._training.data.examples import Example
    from einloom.models._language_model import LanguageModel


def _columns(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for text in given:
        field, _sign, name = text.partition("=")
        if not field.strip() or not name.strip():
            raise click.BadParameter(f"give FIELD=NAME, such as prompt=Question, not {text!r:.80}")
        if columns.setdefault(field.strip().lower(), name) != name:
            raise click.BadParameter(f"the field {field!r:.40} is given two columns")
    return columns


column_option = click.option(
    "--column",
    "columns",
    multiple=True,
    callback=_columns,
    metavar="FIELD=NAME",
    help="Read a field from another column, such as prompt=Question.  Repeatable.",
)


def load_dataset(
    path: Path,
    model: LanguageModel,
    max_length: int | None,
    now: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Dataset[Example]:
    """`now` is the time that a chat template is told."""
    from einloom._training.data.examples import read_dataset
    from einloom._training.data.source import DataSource

    prompts = model._prompts
    if prompts.chat_template is not None:
        prompts = replace(prompts, chat_template=replace(prompts.chat_template, now=now))
    data = read_dataset(DataSource(path, columns), prompts, max_length)
    for line in data.notes():
        note(line)
    return data
