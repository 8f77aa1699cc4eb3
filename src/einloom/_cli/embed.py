"""`einloom embed`."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path

import click

from einloom._cli.options import ModelLoader, debug_option, model_options
from einloom._cli.text_lines import note_cut_lines, text_lines
from einloom._errors import ArgumentError
from einloom._terminal.progress import progress_bar
from einloom._terminal.text import counted, note


@click.command()
@model_options
@click.argument("file")
@click.option("--out", type=click.Path(path_type=Path), required=True, metavar="X.npy", help="Row i is line i.")
@click.option("--batch-size", type=click.IntRange(min=1), default=32, show_default=True, metavar="N")
@click.option("--prompt-name", metavar="NAME", help="One of the model's prompts, such as query.")
@click.option(
    "--normalize/--no-normalize", default=None, help="Give vectors of length 1.  [default: as the model says]"
)
@debug_option
def embed(
    load_model: ModelLoader, file: str, out: Path, batch_size: int, prompt_name: str | None, normalize: bool | None
) -> None:
    """Write a vector for each line of FILE, or of stdin for -.

    MODEL is a Hugging Face id or a folder. A blank line gets a vector too.
    """
    import numpy as np

    from einloom._distributed.job import job
    from einloom._formats.files import replacing

    out, leads = out.expanduser(), job().leads
    if leads:
        _check_out(out, file)
    with ExitStack() as stack:
        lines, model = stack.enter_context(text_lines(file)), load_model.text_encoder()
        options, width = model._vector_options(prompt_name, normalize), model._sentences.width
        sink = stack.enter_context(open(stack.enter_context(replacing(out)) if leads else os.devnull, "wb"))
        header = {"descr": "<f4", "fortran_order": False, "shape": (lines.total, width)}
        np.lib.format.write_array_header_1_0(sink, header)
        done = cut = 0
        with progress_bar("line", lines.total) as advance:
            for part in model._embedded(lines, options, batch_size, lines.place_of):
                sink.write(part.values.tobytes())
                done, cut = done + len(part.values), cut + part.cut
                advance(done, "")
    note_cut_lines(cut, model._embedding_reader.max_length)
    note(f"Wrote {counted(lines.total, 'vector')} of {width} numbers to {out}.")


def _check_out(out: Path, file: str) -> None:
    if out.is_dir():
        raise ArgumentError(f"--out {out} is a folder; name a file, such as {out / 'vectors.npy'}")
    texts = Path(file).expanduser()
    if file != "-" and out.exists() and os.path.exists(texts) and out.samefile(texts):
        raise ArgumentError(f"--out {out} would overwrite the texts; name another file")
