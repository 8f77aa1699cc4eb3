"""The options of `finetune` and `eval` that say what data to read."""

from __future__ import annotations

from pathlib import Path

import click

from einloom._cli.options import Command, decorate


def _columns(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for text in given:
        field, _sign, name = text.partition("=")
        if not field.strip() or not name.strip():
            raise click.BadParameter(f"give FIELD=NAME, such as prompt=Question, not {text!r:.80}")
        if columns.setdefault(field.strip().lower(), name) != name:
            raise click.BadParameter(f"the field {field!r:.40} is given two columns")
    return columns


def data_options(command: Command) -> Command:
    return decorate(
        command,
        click.option(
            "--data", type=click.Path(path_type=Path), required=True, metavar="PATH", help="A file or a folder."
        ),
        click.option(
            "--column",
            "columns",
            multiple=True,
            callback=_columns,
            metavar="FIELD=NAME",
            help="Read a field from another column, such as prompt=Question. May be repeated.",
        ),
        click.option("--max-length", type=int, metavar="N", help="Tokens kept of each record.  [default: 1024]"),
    )
