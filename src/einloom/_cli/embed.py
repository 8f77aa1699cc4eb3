"""`einloom embed`."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import IO

import click

from einloom._cli.inputs import from_leader
from einloom._cli.options import ModelLoader, debug_option, model_options
from einloom._cli.progress import progress_bar
from einloom._cli.terminal import counted, note
from einloom._errors import ArgumentError, DataError
from einloom._formats.text_file import lines_of

_LINES_AT_ONCE = 1024
_CHARACTERS_AT_ONCE = 1 << 20


@click.command()
@model_options
@click.argument("file")
@click.option("--out", type=click.Path(path_type=Path), required=True, metavar="X.npy", help="Row i is line i.")
@click.option("--batch-size", type=click.IntRange(min=1), default=32, show_default=True, metavar="N")
@debug_option
def embed(load_model: ModelLoader, file: str, out: Path, batch_size: int) -> None:
    """Write a vector for each line of FILE, or of stdin for -.

    MODEL is a Hugging Face id or a folder. A blank line gets a vector too.
    """
    import numpy as np

    from einloom._distributed.job import job
    from einloom._formats.files import replacing

    out, ranks, origin = out.expanduser(), job(), "stdin" if file == "-" else file
    with ExitStack() as stack:
        source = stack.enter_context(_opened(file, out)) if ranks.leads else None
        # Counting first finds a bad line before any work is done, and gives the array's header its shape.
        total = ranks.exchange("counts the lines", source and sum(1 for _ in _all_lines(source, origin)))[0] or 0
        model = load_model.text_encoder()
        header = {"descr": "<f4", "fortran_order": False, "shape": (total, model._width)}
        sink = stack.enter_context(open(stack.enter_context(replacing(out)) if ranks.leads else os.devnull, "wb"))
        np.lib.format.write_array_header_1_0(sink, header)
        lines, done, cut = islice(_all_lines(source, origin), total) if source else iter(()), 0, 0
        with progress_bar("line", total) as advance:
            for part in model._embedded(_shared(lines), batch_size, origin):
                sink.write(part.vectors.tobytes())
                done, cut = done + len(part.vectors), cut + part.cut
                advance(done, "")
        if done != total:
            raise DataError(f"{origin} got shorter while it was being read; run the command again")
    if cut:
        note(f"{counted(cut, 'line')} cut to the model's {model._sentences.max_length} tokens.")
    note(f"Wrote {counted(total, 'vector')} of {model._width} numbers to {out}.")


def _opened(file: str, out: Path) -> IO[bytes]:
    """So that it can be read twice: what comes through a pipe is kept in a temporary file."""
    if out.is_dir():
        raise ArgumentError(f"--out {out} is a folder; name a file, such as {out / 'vectors.npy'}")
    path = Path(file).expanduser()
    try:
        if file != "-" and out.exists() and out.samefile(path):
            raise ArgumentError(f"--out {out} would overwrite the texts; name another file")
        if file != "-" and path.is_file():
            return path.open("rb")
        with ExitStack() as stack:
            kept = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(sys.stdin.buffer if file == "-" else stack.enter_context(path.open("rb")), kept)
            return kept
    except OSError as error:
        raise DataError(f"cannot read {file}: {error.strerror}") from error


def _all_lines(source: IO[bytes], origin: str) -> Iterator[str]:
    source.seek(0)
    return lines_of(source, origin)


def _shared(lines: Iterator[str]) -> Iterator[str]:
    """The leading rank's lines, in every rank. They go in groups, since each message has a cost."""
    groups = iter(lambda: _next_lines(lines), [])
    return chain.from_iterable(from_leader(groups, "reads lines"))


def _next_lines(lines: Iterator[str]) -> list[str]:
    group, characters = [], 0
    for line in islice(lines, _LINES_AT_ONCE):
        group.append(line)
        characters += len(line)
        if characters >= _CHARACTERS_AT_ONCE:
            break
    return group
