"""Progress on stderr: a bar on a terminal, and elsewhere a line now and then."""

from __future__ import annotations

import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from einloom._launcher import rank
from einloom._terminal.text import note

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BEFORE_A_LINE = 1
_COMPILING = "Compiling kernels for this CPU, only this once"

_bars_shown: list[object] = []

Advance = Callable[[int, str], None]  # with the count so far, and a remark


@contextmanager
def progress_bar(unit: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Whole lines may be printed meanwhile. On the bar's terminal they appear above it."""
    if not _has_bar():
        yield _lines(unit, total)
        return
    from rich import progress
    from rich.console import Console

    counts = progress.TextColumn(unit), progress.MofNCompleteColumn(), progress.BarColumn()
    remark = progress.TextColumn("{task.description}", markup=False)
    times = progress.TimeRemainingColumn(elapsed_when_finished=True)
    columns = *counts, times, remark
    console = Console(stderr=True, soft_wrap=True)  # or rich would break a long result into several lines
    # What rich redirects goes to stderr, so a stdout that leads anywhere else must be left alone.
    shares_terminal = sys.stdout.isatty() and os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    with progress.Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=shares_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)
        _bars_shown.append(bar)
        try:
            yield lambda count, text: bar.update(task, completed=count, description=text)
        finally:
            _bars_shown.remove(bar)


@contextmanager
def compiling_bar(kernels: int) -> Iterator[Callable[[int], None]]:
    """It leaves no trace on a terminal. Elsewhere, or beside another bar, it is one line if there is a wait."""
    if os.environ.get("EINLOOM_SHOW_COMPILING") == "0":
        yield lambda done: None
        return
    if _has_bar() and not _bars_shown:
        with announcing() as announce:
            announce(f"{_COMPILING}: 0/{kernels}")
            yield lambda done: announce(f"{_COMPILING}: {done}/{kernels}")
        return
    due = time.monotonic() + _SECONDS_BEFORE_A_LINE

    def advance(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due and done < kernels:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            note(f"{_COMPILING}: {done}/{kernels}")

    yield advance


@contextmanager
def announcing() -> Iterator[Callable[[str], None]]:
    """Names each piece of work before it starts, so that the last name is still there if it kills the process.

    On a terminal each name replaces the one before. A bar would not do, since it is drawn later, by another thread.
    """
    if not _has_bar():
        yield note
        return

    def replace_line(text: str) -> None:
        width = shutil.get_terminal_size().columns - 1  # a line that wrapped could not be replaced
        print(f"\r{text[:width]:<{width}}", end="" if text else "\r", file=sys.stderr, flush=True)

    try:
        yield replace_line
    finally:
        replace_line("")


def make_way_for_pipe() -> None:
    """Before printing beside a bar: erases it until its next refresh, if stdout is a pipe.

    A reader such as jq or tee may write to the bar's terminal, and would begin at the end of the bar.
    """
    if _has_bar() and stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode):
        from rich.console import Console
        from rich.control import Control
        from rich.segment import ControlType

        Console(stderr=True).control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))


def _has_bar() -> bool:
    return sys.stderr.isatty() and rank() == 0


def _lines(unit: str, total: int) -> Advance:
    last = time.monotonic()

    def advance(count: int, text: str) -> None:
        nonlocal last
        if count == total or time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            note(f"{unit} {count}/{total} {text}".rstrip())

    return advance
