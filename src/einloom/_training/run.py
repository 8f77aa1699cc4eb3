"""A run of fine-tuning. Each step follows from the checkpoint and the step's number alone, so resuming is exact."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._engine.stepper import Params
from einloom._errors import ArgumentError, CheckpointError, Error
from einloom._tensor.borrowing import adopt, borrowed
from einloom._training.checkpoint import TrainingCheckpoint
from einloom._training.data.dataset import Dataset
from einloom._training.data.examples import Example
from einloom._training.run_folder import LogEntry, RunFolder
from einloom._training.settings import RunSettings
from einloom._training.step import Batch, Trainer, batches, trained_names
from einloom.models._language_model import LanguageModel
from einloom.optim._optimizers import Schedule

_WARMUP_SHARE = 0.05
_CLIP_NORM = 1.0
_WHY_OTHER_DATA = (
    ": it gives other tokens or labels, because the file, the tokenizer or the chat template has changed, "
    "or because this version of einloom corrects what an earlier one learnt from it"
)


class DivergedError(Error):
    """The loss, a gradient or a weight is no longer finite."""


class Run:
    def __init__(
        self,
        model: LanguageModel,
        settings: RunSettings,
        data: Dataset[Example],
        held_out: Dataset[Example] | None,
        folder: RunFolder,  # which only the leading rank touches
        resumed: TrainingCheckpoint | None,
        started: str,  # the time that the chat template was told
    ) -> None:
        self._settings, self._data, self._held_out, self._folder = settings, data, held_out, folder
        self._sources = {
            "model": model._checkpoint.fingerprint() + (model._quantize or ""),
            "precision": model._architecture.precision,
            "data": data.fingerprint(),
            "adapter": json.dumps(model._adapter and model._adapter.config.settings.values, sort_keys=True),
        }
        self._processes = model._processes
        terms = repr((settings, self._sources, held_out and held_out.fingerprint())).encode()
        self._processes.agree(f"trains with the data and options {hashlib.sha256(terms).hexdigest()[:12]}")
        self._model = _trainable(model, settings)
        self.total = settings.total_steps(len(data.examples))
        self.step = self._saved_step = resumed.step if resumed else 0
        if resumed:
            self._check_same_run(resumed)
        if (template := model._prompts.chat_template) and template.reads_the_clock:
            self._sources["started"] = started

        self._rate = _schedule(settings.lr, self.total)
        optimizer = el.optim.adamw(self._rate, weight_decay=0, clip_norm=_CLIP_NORM)
        state = (resumed.trained, resumed.optimizer) if resumed and resumed.trained and resumed.optimizer else None
        self._trainer = Trainer(self._model, optimizer, state)
        self.history: list[LogEntry] = []
        if self._processes.leads:
            if not self.step:
                TrainingCheckpoint(settings, self._sources).write(folder.checkpoint)
            self.history = folder.rewind_log(self.step)

    @property
    def trained_count(self) -> int:
        return sum(weight.size for weight in self._trainer.trained.values())

    def held_out_loss(self) -> float | None:
        if (data := self._held_out) is None:
            return None
        return sum(map(self._trainer.summed_loss, batches(data.examples, self._settings.batch_size))) / data.targets

    def steps(self, interrupted: Callable[[], bool]) -> Iterator[LogEntry]:
        """Train to the end, or until `interrupted`. Either way the last step is saved."""
        if self.step == self.total and self._processes.leads:
            self._export(self._trainer.trained)  # the process may have died between the checkpoint and this
        while self.step < self.total:
            parts = list(batches(self._examples(), self._settings.batch_size))
            rate, result = self._rate(self.step).item(), self._trainer.step(parts)
            self.step += 1
            self._require_finite("loss", result.loss)
            self._require_finite("gradient", result.gradient_norm)
            entry = {"step": self.step, "loss": result.loss, "lr": rate, "grad_norm": result.gradient_norm}
            due = self.step % self._settings.save_every == 0 or self.step == self.total
            if due and (loss := self.held_out_loss()) is not None:
                self._require_finite("held-out loss", loss)
                entry["eval_loss"] = loss
            stopping = any(self._processes.exchange("ends a step", interrupted()))
            if self._processes.leads:
                self._folder.log(entry, durable=due or stopping)
                self.history.append(entry)
            if due or stopping:
                self._save(parts[0])
            yield entry
            if stopping:
                return

    def _examples(self) -> list[Example]:
        examples, count = self._data.examples, self._settings.examples_per_step
        epoch, number = divmod(self.step, self._settings.steps_per_epoch(len(examples)))
        order = _shuffled(self._settings.seed, epoch, len(examples))
        return [examples[i] for i in order[number * count : (number + 1) * count]]

    def _save(self, probe: Batch) -> None:
        trainer = self._trainer
        # A step's own loss comes from before its update, and so cannot vouch for these weights.
        self._require_finite("loss after the update", trainer.summed_loss(probe))
        trained, state = el.tree.map(self._for_writing, (trainer.trained, trainer.state))
        if self._processes.leads:
            for tensor in el.tree.flatten((trained, state))[0]:
                self._require_finite("update", float(borrowed(tensor).sum(dtype=np.float64)))
            TrainingCheckpoint(self._settings, self._sources, self.step, trained, state).write(self._folder.checkpoint)
            self._export(trained)
        self._processes.agree("has saved")
        self._saved_step = self.step

    def _for_writing(self, tensor: Tensor) -> Tensor | None:
        """Every rank takes part in gathering a tensor, and the leading one keeps it."""
        if not self._processes.is_distributed:
            return tensor
        whole = adopt(borrowed(tensor), tensor.names)
        return whole if self._processes.leads else None

    def _export(self, trained: Params) -> None:
        params = self._trainer.frozen | trained
        if adapter := self._model._adapter:
            base = self._model._checkpoint
            adapter = replace(adapter, documents=base.documents_for_adapter(adapter.documents))
            adapter.with_base_revision(base.source, base.revision).save(self._folder.path, params)
        else:
            self._model._with_params(params).save(self._folder.path)

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            kept = f"the checkpoint of step {self._saved_step} is kept" if self._saved_step else "nothing was saved"
            raise DivergedError(
                f"the {what} is not finite ({value}) at step {self.step}, so training stops and {kept}; "
                "try a lower --lr with another --out"
            )

    def _check_same_run(self, resumed: TrainingCheckpoint) -> None:
        for name, fingerprint in self._sources.items():
            if ({"precision": "float32"} | resumed.sources).get(name) != fingerprint:
                why = _WHY_OTHER_DATA if name == "data" else ""
                raise CheckpointError(
                    f"the {name} is not the one that the run in {self._folder.path} started with{why}; "
                    "give the same again, or start a new run with another --out"
                )
        if self.step > self.total:
            raise ArgumentError(f"the run has already taken {self.step} steps, more than the {self.total} asked for")
        params = self._model._params
        if resumed.trained and _shapes(resumed.trained) != _shapes({n: params[n] for n in trained_names(self._model)}):
            raise CheckpointError(f"{self._folder.checkpoint} is damaged: its tensors do not fit the model")


def _schedule(peak: float, steps: int) -> Schedule:
    """Shifted by one, so that neither the first step nor the last has a rate of zero."""
    schedule = el.optim.warmup_cosine(peak, math.ceil(_WARMUP_SHARE * steps), steps + 1)
    return lambda taken: schedule(taken + 1)


def _trainable(model: LanguageModel, settings: RunSettings) -> LanguageModel:
    if settings.full:
        return model._with_adapter_folded() if model._adapter else model
    if model._adapter:
        return model
    return model._with_new_adapter(settings.lora_rank, settings.lora_alpha, settings.lora_targets, settings.seed)


def _shapes(params: Params) -> dict[str, object]:
    return {name: (weight.shape, weight.names) for name, weight in params.items()}


@lru_cache(maxsize=1)
def _shuffled(seed: int, epoch: int, count: int) -> NDArray[np.intp]:
    """From einloom's own generator, since NumPy may change its streams between a checkpoint and its resumption."""
    key = el.random.split(el.random.key(seed), epoch + 1)[epoch]
    return np.argsort(el.random.split(key, count).numpy(), kind="stable")
