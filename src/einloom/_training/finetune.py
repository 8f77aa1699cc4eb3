"""`el.finetune`: from a model, data and options to a finished run."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from typing import Any, cast

from einloom._backends.cpu.device import CPU
from einloom._distributed.job import job
from einloom._errors import ArgumentError
from einloom._formats.files import as_path
from einloom._ir.builder import eagerly
from einloom._terminal.text import counted, note
from einloom._training.arguments import FinetuneArguments, read_arguments
from einloom._training.checkpoint import TrainingCheckpoint
from einloom._training.data.dataset import Dataset
from einloom._training.data.source import DataSource
from einloom._training.methods import TrainingMethod, method_for
from einloom._training.plot import plot_losses
from einloom._training.run import Run
from einloom._training.run_folder import RunFolder
from einloom._training.settings import RunSettings, check_given, settle
from einloom._training.sources import STARTED, require_same_sources, sources_of
from einloom._training.watching import watch
from einloom.models._load import AnyModel, load
from einloom.models._model import Model

_SILENT_SECONDS = 60  # of a rank, which a reward that keeps Python's lock may be for a while


@eagerly()
def finetune(
    model: str | os.PathLike[str] | Model[Any],
    data: str | os.PathLike[str] | Iterable[Any],
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> AnyModel:
    """Train a LoRA adapter, or with `full=True` all weights, and give the tuned model.

    `model` is a source, as `el.models.load` takes it, or a loaded model, which is left as it is. `data` is a file, a
    folder or any iterable of records. The folder `out` gets the result, a log and a checkpoint; without it, nothing
    is written. Progress goes to stderr.

    The options are those of `einloom finetune`, with underscores:

    - the method: `method` ("sft", "dpo" or "grpo"), `beta`, `reward`, `group`, `max_tokens`, `temperature`
    - what is trained: `full`, `lora_rank`, `lora_alpha`, `lora_targets`, `lora_dropout`
    - the updates: `steps` or `epochs`, `lr`, `schedule`, `warmup`, `weight_decay`, `batch_size`, `grad_accum`, `seed`
    - the data: `columns`, `max_length`, `eval_data` or `eval_split`, `preview`
    - the run: `resume`, `save_every`, `keep_best`, `recompute`, `threads`
    - for a source: `adapter`, `quantize`, `precision`, `device`, `shards`, `revision`, `context`, `chat_template`
    """
    arguments = read_arguments(options)
    _check_model(model, arguments)
    source = DataSource(data, arguments.columns)
    folder = None if out is None or arguments.preview else RunFolder(as_path(out, "finetune's out"))
    if arguments.resume and out is None:
        raise ArgumentError("resume needs out, the folder of the run to go on with")
    with ExitStack() as stack:
        if arguments.threads is not None:
            stack.enter_context(CPU.using_threads(arguments.threads))
        saved = stack.enter_context(folder.claimed(arguments.resume)) if folder and job().leads else None
        resumed = job().exchange("starts a run", saved)[0]  # other hosts may not see the folder
        settings = settle(arguments.given, resumed.settings if resumed else None)
        loaded = model if isinstance(model, Model) else load(model, **arguments.loading)
        if arguments.preview:
            method = method_for(loaded, settings.method, source, arguments.reward)
            preview = _read(method, source, settings.max_length).preview()
            if job().leads:
                print(preview, flush=True)
            return cast(AnyModel, loaded)
        run = _prepared_run(loaded, source, arguments, settings, folder, resumed)
        _finish(run, folder, settings)
        return cast(AnyModel, run.tuned())


def _check_model(model: object, arguments: FinetuneArguments) -> None:
    loading = arguments.loading
    if isinstance(model, Model):
        if loading:
            raise ArgumentError(f"the model is loaded already, so give {next(iter(loading))} to el.models.load instead")
        check_given(arguments.given, model._adapter is not None, model._quantize is not None)
    elif isinstance(model, str | os.PathLike):
        check_given(arguments.given, "adapter" in loading, "quantize" in loading)
    else:
        raise ArgumentError(f"finetune takes a model's source or what el.models.load gives, not {type(model).__name__}")


def _prepared_run(
    model: Model[Any],
    source: DataSource,
    arguments: FinetuneArguments,
    settings: RunSettings,
    folder: RunFolder | None,
    resumed: TrainingCheckpoint | None,
) -> Run:
    if settings.keep_best and arguments.eval_data is None and settings.eval_split is None:
        raise ArgumentError("--keep-best needs held-out data to judge by; give --eval-data or --eval-split")
    if settings.method == "grpo" and arguments.reward is None:
        raise ArgumentError("--method grpo needs --reward, a function of a completion and its record")
    # Templates that show the date must show the same one to every rank, and to a run that resumes another day.
    now = job().exchange("reads the clock", datetime.now().isoformat())[0]
    started = resumed.sources.get(STARTED, now) if resumed else now
    method = method_for(model, settings.method, source, arguments.reward, started)

    data, held_out = _read(method, source, settings.max_length), None
    settings = replace(settings, max_length=data.max_length)
    if settings.eval_split is not None:
        if arguments.eval_data is not None:
            raise ArgumentError("the run to resume has --eval-split, so --eval-data does not apply")
        data, held_out = data.split(settings.eval_split, settings.seed)
        note(f"Holding out {counted(len(held_out.examples), 'example')}, and training on {len(data.examples):,}.")
    elif arguments.eval_data is not None:
        held_out = _read(method, DataSource(arguments.eval_data, arguments.columns, "eval_data"), data.max_length)
    job().agree(f"holds out {held_out.fingerprint()[:12] if held_out else 'nothing'}")

    sources = sources_of(model, settings, data, held_out)
    for name, source_text in sources.items():
        job().agree(f"trains with the {name} {hashlib.sha256(source_text.encode()).hexdigest()[:12]}")
    if folder and resumed:
        require_same_sources(sources, resumed.sources, folder.path)
    if method.reads_the_clock:
        sources[STARTED] = started
    objective = method.objective(settings, data, held_out)
    if folder and model._replaced - objective.trained_names and not settings.full:
        note("The model's weights are not those of its files, so save it too: the adapter fits only them.")
    return Run(objective, data.examples, held_out.examples if held_out else None, sources, folder, resumed)


def _read(method: TrainingMethod, source: DataSource, max_length: int | None) -> Dataset[Any]:
    data = method.read(source, max_length)
    note("\n".join(data.notes()))
    return data


def _finish(run: Run, folder: RunFolder | None, settings: RunSettings) -> None:
    try:
        with job().ending_on_silence(_SILENT_SECONDS):
            watch(run, can_save=folder is not None)
    finally:
        if folder and run.history and not plot_losses(run.history, folder.plot):
            note("For a plot of the loss, install matplotlib (einloom's plot extra).")
    job().agree("has written its files")  # another rank might else read them, or end the job, too soon
    if run.step < run.total:
        note(f"Stopped and saved at step {run.step} of {run.total}; add --resume to go on.")
        raise KeyboardInterrupt
    if run.best:
        note(f"Kept the weights of step {run.best.step}, which did best on the held-out data.")
    if folder:
        out = folder.path
        note(f"Wrote the model to {out}." if settings.full else f"Wrote the adapter to {out}; use it with --adapter.")
