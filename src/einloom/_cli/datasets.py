"""The option that says which columns of the data to read."""

from __future__ import annotations

import click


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
