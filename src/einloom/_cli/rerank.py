"""`einloom rerank`."""

from __future__ import annotations

import click

from einloom._cli.options import ModelLoader, debug_option, model_options
from einloom._cli.text_lines import note_cut_lines, text_lines
from einloom._terminal.progress import progress_bar
from einloom._terminal.text import as_field


@click.command()
@model_options
@click.argument("query")
@click.argument("file")
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Lines to show.  [default: all]")
@debug_option
def rerank(load_model: ModelLoader, query: str, file: str, top: int | None) -> None:
    """Show the lines of FILE, or of stdin for -, that answer QUERY best.

    MODEL is a Hugging Face id or a folder. Each result has a score, the line's number and its text, with tabs between
    them. Blank lines are left out.
    """
    with text_lines(file) as lines:
        documents = {index: line for index, line in enumerate(lines) if line.strip()}
    model, indices = load_model.reranker(), list(documents)
    scores: list[float] = []
    cut = 0
    with progress_bar("line", len(indices)) as advance:
        for part in model._reranked(query, documents.values(), lambda number: lines.place_of(indices[number])):
            scores += part.values.tolist()
            cut += part.cut
            advance(len(scores), "")
    for score, index in sorted(zip(scores, indices), key=lambda result: -result[0])[:top]:
        click.echo(f"{score:.6g}\t{index + 1}\t{as_field(documents[index])}")
    note_cut_lines(cut, model._reranking_reader.max_length)
