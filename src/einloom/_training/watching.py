"""Taking a run to its end in front of a person: its progress on stderr, and Ctrl-C."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from einloom._terminal.progress import progress_bar
from einloom._terminal.text import note
from einloom._training.run import Run

_SHOWN = ("loss", "reward", "accuracy")


def watch(run: Run, can_save: bool) -> None:
    start = f", from step {run.step}" if run.step else ""
    note(f"Training {run.trained_count:,} parameters for {run.total:,} steps{start}.")
    if not run.step and (figures := run.held_out_figures()):
        note(f"step 0: held-out {_described(figures)}")
    with _deferred_signals(can_save) as interrupted, progress_bar("step", run.total, run.step) as advance:
        for entry in run.steps(interrupted):
            advance(entry["step"], _described(entry))
            if held_out := _described(entry, "eval_"):
                note(f"step {entry['step']}: held-out {held_out}")


def _described(figures: Mapping[str, float], prefix: str = "") -> str:
    return ", ".join(f"{name} {figures[prefix + name]:.4f}" for name in _SHOWN if prefix + name in figures)


@contextmanager
def _deferred_signals(can_save: bool) -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C or SIGTERM waits for the step to end, since halfway through it the weights are unusable."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    is_deferring = can_save and threading.current_thread() is threading.main_thread()  # no other may set a handler
    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if is_deferring}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
