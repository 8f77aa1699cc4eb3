"""Input that only the leading rank can read, since a launcher gives stdin to no other."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO, TypeVar

from einloom._errors import DataError
from einloom._terminal.text import note

T = TypeVar("T")


def stdin_is_a_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def stdin_bytes() -> IO[bytes]:
    if sys.stdin is None:
        raise DataError("cannot read stdin: it is closed")
    if sys.stdin.isatty():
        note(f"Reading stdin; {'Ctrl-Z and Enter' if os.name == 'nt' else 'Ctrl-D'} on a new line ends it.")
    return sys.stdin.buffer


def origin_of(file: str) -> str:
    return "stdin" if file == "-" else file


def opened(file: str) -> AbstractContextManager[IO[bytes]]:
    """Stdin for "-", which stays open."""
    try:
        return nullcontext(stdin_bytes()) if file == "-" else Path(file).expanduser().open("rb")
    except OSError as error:
        raise DataError(f"cannot read {file}: {error.strerror}") from error


def from_leader(items: Iterable[T], activity: str) -> Iterator[T]:
    """The leading rank's items, in every rank, each as it is needed. The other ranks' are never read."""
    from einloom._distributed.job import job

    ranks = job()
    own = iter(items if ranks.leads else ())
    while (item := ranks.exchange(activity, next(own, None))[0]) is not None:
        yield item
