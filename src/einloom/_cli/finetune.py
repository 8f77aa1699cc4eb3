"""`einloom finetune`."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from einloom._cli.datasets import load_dataset
from einloom._cli.options import ModelLoader, chat_template_option, context_option, debug_option, model_options
from einloom._terminal.progress import progress_bar
from einloom._terminal.text import note

if TYPE_CHECKING:
    from einloom._training.run import Run

_COUNT = click.IntRange(min=1)
_PATH = click.Path(path_type=Path)


def _names(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...] | None:
    return tuple(name for text in given for name in text.replace(",", " ").split()) or None


@click.command()
@model_options
@context_option
@chat_template_option
@click.option("--data", type=_PATH, required=True, metavar="FILE", help="JSON Lines or plain text to learn from.")
@click.option("--out", type=_PATH, required=True, metavar="DIR", help="Where the result, log and checkpoint go.")
@click.option("--resume", is_flag=True, help="Go on with the run in --out, with the options that it had.")
@click.option("--full", is_flag=True, default=None, help="Train every weight instead of a LoRA adapter.")
@click.option("--lora-rank", type=click.IntRange(1, 4096), metavar="R", help="[default: 8]")
@click.option("--lora-alpha", type=float, metavar="A", help="Updates are scaled by A / R.  [default: 2R]")
@click.option(
    "--lora-targets",
    multiple=True,
    callback=_names,
    metavar="NAMES",
    help="Layers to adapt, such as q_proj,v_proj.  [default: all-linear]",
)
@click.option("--steps", type=_COUNT, metavar="N", help="Updates to make.")
@click.option("--epochs", type=_COUNT, metavar="N", help="Passes over the data.  [default: 1]")
@click.option("--lr", type=float, metavar="X", help="Peak learning rate.  [default: 2e-4, with --full 2e-5]")
@click.option("--batch-size", type=click.IntRange(1, 4096), metavar="N", help="Examples at once.  [default: 4]")
@click.option("--grad-accum", type=_COUNT, metavar="N", help="Batches in each update.  [default: 1]")
@click.option("--max-length", type=int, metavar="N", help="Tokens kept of each record.  [default: 1024]")
@click.option("--eval-data", type=_PATH, metavar="FILE", help="Held-out data, scored at each checkpoint.")
@click.option("--save-every", type=_COUNT, metavar="N", help="Steps between checkpoints.  [default: 100]")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", help="For LoRA and shuffling.  [default: 0]")
@debug_option
def finetune(
    load_model: ModelLoader, data: Path, out: Path, resume: bool, eval_data: Path | None, **options: Any
) -> None:
    """Train a LoRA adapter, or with --full all weights.

    MODEL is a Hugging Face id, a folder or a GGUF file. Each record has "text", "prompt" and "completion",
    or "messages". Ctrl-C saves and stops.
    """
    from einloom._distributed.job import job
    from einloom._training.plot import plot_losses
    from einloom._training.run import Run
    from einloom._training.run_folder import RunFolder
    from einloom._training.settings import check_given, settle

    given = {name: value for name, value in options.items() if value is not None}
    check_given(given, load_model.adapter is not None, load_model.quantize)
    folder = RunFolder(out.expanduser())
    with ExitStack() as stack:
        saved = stack.enter_context(folder.claimed(resume)) if job().leads else None
        resumed = job().exchange("starts a run", saved)[0]  # other hosts may not see the folder
        settings = settle(given, resumed.settings if resumed else None)
        model = load_model.language_model()
        # Templates that show the date must show the same one to every rank, and to a run that resumes another day.
        now = job().exchange("reads the clock", datetime.now().isoformat())[0]
        started = resumed.sources.get("started", now) if resumed else now
        dataset = load_dataset(data, model, settings.max_length, started)
        settings = dataclasses.replace(settings, max_length=dataset.max_length)
        held_out = load_dataset(eval_data, model, settings.max_length, started) if eval_data else None
        run = Run(model, settings, dataset, held_out, folder, resumed, started)
        try:
            _train(run)
        finally:
            if run.history and not plot_losses(run.history, folder.plot):
                note("For a plot of the loss, install matplotlib (einloom's plot extra).")
    if run.step < run.total:
        note(f"Stopped and saved at step {run.step} of {run.total}; add --resume to go on.")
        raise KeyboardInterrupt
    note(f"Wrote the model to {out}." if settings.full else f"Wrote the adapter to {out}; use it with --adapter.")


def _train(run: Run) -> None:
    start = f", from step {run.step}" if run.step else ""
    note(f"Training {run.trained_count:,} parameters for {run.total:,} steps{start}.")
    if not run.step and (loss := run.held_out_loss()) is not None:
        note(f"step 0: held-out loss {loss:.4f}")
    with _deferred_signals() as interrupted, progress_bar("step", run.total, run.step) as advance:
        for entry in run.steps(interrupted):
            advance(entry["step"], f"loss {entry['loss']:.4f}")
            if "eval_loss" in entry:
                note(f"step {entry['step']}: held-out loss {entry['eval_loss']:.4f}")


@contextmanager
def _deferred_signals() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C or SIGTERM waits for the step to end, since halfway through it the weights are unusable."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
