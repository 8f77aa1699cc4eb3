"""Showing an answer: its text on stdout, and what there is to say about it on stderr."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from einloom._terminal.text import ControlFilter, counted, note

if TYPE_CHECKING:
    from einloom._engine.answer import Answer


def show_answer(answer: Answer, pieces: Iterator[str]) -> str:
    """Write the pieces as they come, then end the line. Returns a description of the speed."""
    controls = ControlFilter() if sys.stdout.isatty() else None
    started = time.perf_counter()
    first: tuple[float, int] | None = None
    try:
        for piece in pieces:
            first = first or (time.perf_counter(), len(answer.tokens))
            print(controls.push(piece) if controls else piece, end="", flush=True)
        ended = time.perf_counter()
    finally:
        if first or answer.finish_reason:
            print(flush=True)

    if answer.finish_reason == "length":
        if answer.max_tokens < answer.options.max_tokens:
            note("The answer was cut: the model's context is full.")
        else:
            note(f"The answer was cut at {counted(answer.max_tokens, 'token')}; raise --max-tokens for more.")

    first_time, first_tokens = first or (ended, len(answer.tokens))
    speed = f"prompt: {counted(len(answer.prompt_ids), 'token')} in {first_time - started:.2f} s; "
    speed += f"answer: {counted(len(answer.tokens), 'token')}"
    if len(answer.tokens) > first_tokens:
        speed += f" at {(len(answer.tokens) - first_tokens) / (ended - first_time):.1f} tokens/s"
    return speed
