"""A file of texts, one to a line, which the leading rank reads for all."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import IO

from einloom._cli.inputs import from_leader, opened, origin_of
from einloom._errors import DataError
from einloom._formats.text_file import lines_of
from einloom._terminal.text import counted, note

_LINES_AT_ONCE = 1024
_CHARACTERS_AT_ONCE = 1 << 20


class TextLines:
    def __init__(self, source: IO[bytes] | None, origin: str) -> None:
        from einloom._distributed.job import job

        self._source, self.origin = source, origin
        # Counting first finds a bad line before any work is done.
        self.total: int = job().exchange("counts the lines", sum(1 for _ in self._own()))[0]

    def __iter__(self) -> Iterator[str]:
        """In every rank. They go in groups, since each message has a cost."""
        lines, count = islice(self._own(), self.total), 0
        groups = iter(lambda: _next_lines(lines), [])
        for count, line in enumerate(chain.from_iterable(from_leader(groups, "reads lines")), 1):  # noqa: B007
            yield line
        if count != self.total:
            raise DataError(f"{self.origin} got shorter while it was being read; run the command again")

    def place_of(self, index: int) -> str:
        return f"{self.origin}:{index + 1}"

    def _own(self) -> Iterator[str]:
        if self._source is None:
            return iter(())
        self._source.seek(0)
        return lines_of(self._source, self.origin)


@contextmanager
def text_lines(file: str) -> Iterator[TextLines]:
    """Those of stdin for "-"."""
    from einloom._distributed.job import job

    with ExitStack() as stack:
        source = stack.enter_context(_rereadable(file)) if job().leads else None
        yield TextLines(source, origin_of(file))


def note_cut_lines(cut: int, limit: int) -> None:
    if cut:
        note(f"{counted(cut, 'line')} cut to the model's {limit} tokens.")


@contextmanager
def _rereadable(file: str) -> Iterator[IO[bytes]]:
    """What comes from stdin or through a pipe is kept in a temporary file."""
    with opened(file) as source:
        if file != "-" and source.seekable():
            yield source
            return
        with tempfile.TemporaryFile() as kept:
            shutil.copyfileobj(source, kept)
            yield kept


def _next_lines(lines: Iterator[str]) -> list[str]:
    group, characters = [], 0
    for line in islice(lines, _LINES_AT_ONCE):
        group.append(line)
        characters += len(line)
        if characters >= _CHARACTERS_AT_ONCE:
            break
    return group
