"""A run of fine-tuning. Each step follows from the checkpoint and the step's number alone, so resuming is exact."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._distributed.job import job
from einloom._distributed.replicas import replicas_for
from einloom._engine.stepper import Params
from einloom._errors import ArgumentError, CheckpointError, Error
from einloom._tensor.borrowing import adopt, borrowed
from einloom._training.checkpoint import BestSoFar, TrainingCheckpoint
from einloom._training.held_out import held_out_figures
from einloom._training.objective import Objective, Occasion
from einloom._training.run_folder import LogEntry, RunFolder
from einloom._training.schedule import rate_schedule
from einloom._training.step import Trainer
from einloom.models._model import Model, detached

_CLIP_NORM = 1.0


class DivergedError(Error):
    """The loss, a gradient or a weight is no longer finite."""


class Run:
    def __init__(
        self,
        objective: Objective[Any, Any],
        examples: Sequence[Any],
        held_out: Sequence[Any] | None,
        sources: dict[str, str],
        folder: RunFolder | None,  # which only the leading rank touches
        resumed: TrainingCheckpoint | None,
    ) -> None:
        self._objective, self._settings, self._sources = objective, objective.settings, sources
        self._examples, self._held_out, self._folder = examples, held_out, folder
        self._replicas = replicas_for(objective.model._processes.count)
        terms = repr((self._settings, sources, folder is None, held_out and len(held_out))).encode()
        job().agree(f"trains with the data and options {hashlib.sha256(terms).hexdigest()[:12]}")
        self.total = self._settings.total_steps(len(examples))
        self.step = self._saved_step = resumed.step if resumed else 0
        self.best = resumed.best if resumed else None
        if resumed:
            self._check_fits(resumed)

        self._rate = rate_schedule(self._settings, self.total)
        state = (resumed.trained, resumed.optimizer) if resumed and resumed.trained and resumed.optimizer else None
        optimizer = el.optim.adamw(self._rate, weight_decay=0, clip_norm=_CLIP_NORM)
        self._trainer = Trainer(objective, self._replicas, optimizer, self._rate, state)
        self.history: list[LogEntry] = []
        if folder and job().leads:
            if not self.step:
                TrainingCheckpoint(self._settings, sources).write(folder.checkpoint)
            self.history = folder.rewind_log(self.step)

    @property
    def trained_count(self) -> int:
        return sum(weight.size for weight in self._trainer.trained.values())

    def held_out_figures(self) -> dict[str, float]:
        if self._held_out is None:
            return {}
        return held_out_figures(self._objective, self._trainer, self._replicas, self._held_out)

    def tuned(self) -> Model[Any]:
        trained = self.best.trained if self.best else self._trainer.trained
        model: Model[Any] = self._objective.tuned(self._trainer.frozen | trained)
        model._replaced |= self._objective.trained_names
        return model

    def steps(self, interrupted: Callable[[], bool]) -> Iterator[LogEntry]:
        """Train to the end, or until `interrupted`. Either way the last step is saved."""
        if self.step == self.total and job().leads:
            self._export(self._trainer.trained, self.best)  # the process may have died between the checkpoint and this
        while self.step < self.total:
            work = self._objective.work(self._next_examples(), Occasion(self.step, self._trainer, self._replicas))
            rate, figures = self._rate(self.step).item(), self._trainer.step(work)
            self.step += 1
            self._require_finite("loss", figures["loss"])
            self._require_finite("gradient", figures["grad_norm"])
            entry = {"step": self.step, "loss": figures["loss"], "lr": rate, **figures}
            due = self.step % self._settings.save_every == 0 or self.step == self.total
            if due and (held_out := self.held_out_figures()):
                self._judge(held_out)
                entry |= {f"eval_{name}": value for name, value in held_out.items()}
            stopping = any(job().exchange("ends a step", interrupted()))
            if self._folder and job().leads:
                self._folder.log(entry, durable=due or stopping)
                self.history.append(entry)
            if due or stopping:
                self._save(work.batches[:1])
            yield entry
            if stopping:
                return

    def _next_examples(self) -> list[Any]:
        examples, count = self._examples, self._settings.examples_per_step
        epoch, number = divmod(self.step, self._settings.steps_per_epoch(len(examples)))
        order = _shuffled(self._settings.seed, epoch, len(examples))
        return [examples[int(i)] for i in order[number * count : (number + 1) * count]]

    def _judge(self, held_out: dict[str, float]) -> None:
        for name, value in held_out.items():
            self._require_finite(f"held-out {name}", value)
        badness = self._objective.badness(held_out)
        if self._settings.keep_best and (self.best is None or badness < self.best.badness):
            self.best = BestSoFar(self.step, badness, detached(self._trainer.trained))

    def _save(self, probe: Sequence[Any]) -> None:
        trainer = self._trainer
        # A step's own loss comes from before its update, and so cannot vouch for these weights.
        self._require_finite("loss after the update", trainer.tally(probe).sums["loss"])
        if self._folder is None:
            return
        if self._replicas.index == 0:
            trees = trainer.trained, trainer.state, self.best and self.best.trained
            trained, state, best_trained = el.tree.map(self._for_writing, trees)
        if job().leads:
            for tensor in el.tree.flatten((trained, state))[0]:
                self._require_finite("update", float(borrowed(tensor).sum(dtype=np.float64)))
            best = self.best and self.best._replace(trained=best_trained)
            checkpoint = TrainingCheckpoint(self._settings, self._sources, self.step, trained, state, best)
            checkpoint.write(self._folder.checkpoint)
            self._export(trained, best)
        job().agree("has saved")
        self._saved_step = self.step

    def _for_writing(self, tensor: Tensor) -> Tensor | None:
        """Every shard takes part in gathering a tensor, and the leading one keeps it."""
        if not self._objective.model._processes.is_distributed:
            return tensor
        whole = adopt(borrowed(tensor), tensor.names)
        return whole if job().leads else None

    def _export(self, latest: Params, best: BestSoFar | None) -> None:
        assert self._folder is not None
        self._objective.export(self._folder.path, self._trainer.frozen | (best.trained if best else latest))

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            kept = f"the checkpoint of step {self._saved_step} is kept" if self._saved_step else "nothing was saved"
            raise DivergedError(
                f"the {what} is not finite ({value}) at step {self.step}, so training stops and {kept}; "
                f"try a lower --lr{' with another --out' if self._folder else ''}"
            )

    def _check_fits(self, resumed: TrainingCheckpoint) -> None:
        assert self._folder is not None
        if self.step > self.total:
            raise ArgumentError(f"the run has already taken {self.step} steps, more than the {self.total} asked for")
        params = self._objective.model._params
        wanted = _shapes({name: params[name] for name in self._objective.trained_names})
        for stored in (resumed.trained, resumed.best and resumed.best.trained):
            if stored and _shapes(stored) != wanted:
                raise CheckpointError(f"{self._folder.checkpoint} is damaged: its tensors do not fit the model")


def _shapes(params: Params) -> dict[str, object]:
    return {name: (weight.shape, weight.names) for name, weight in params.items()}


@lru_cache(maxsize=1)
def _shuffled(seed: int, epoch: int, count: int) -> NDArray[np.intp]:
    """From einloom's own generator, since NumPy may change its streams between a checkpoint and its resumption."""
    key = el.random.split(el.random.key(seed), epoch + 1)[epoch]
    return np.argsort(el.random.split(key, count).numpy(), kind="stable")
