"""The one file from which a run resumes: a tree as `el.save` writes it. docs/fine-tuning.md lists its entries."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import einloom as el
from einloom._engine.stepper import Params
from einloom._errors import CheckpointError
from einloom._training.settings import RunSettings
from einloom.optim._optimizers import State

_VERSION = 1


@dataclass(frozen=True)
class TrainingCheckpoint:
    settings: RunSettings
    # The precision, a fingerprint for the model, the data and the adapter's config, and the time if a template asks.
    sources: dict[str, str]
    step: int = 0
    # None at step 0, where they follow from the rest.
    trained: Params | None = None
    optimizer: State | None = None

    def write(self, path: Path) -> None:
        el.save(path, {"version": _VERSION, **vars(self)})


def read_checkpoint(path: Path) -> TrainingCheckpoint:
    match el.load(path):
        case {
            "version": 1,
            "settings": dict(settings),
            "sources": dict(sources),
            "step": int(step),
            "trained": dict() | None as trained,
            "optimizer": dict() | None as optimizer,
        } if settings.keys() == vars(RunSettings()).keys() and (step == 0) == (trained is None) == (optimizer is None):
            return TrainingCheckpoint(RunSettings(**settings), sources, step, trained, optimizer)
        case {"version": int(version)} if version > _VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this einloom reads up to {_VERSION}; upgrade einloom"
            )
    raise CheckpointError(f"{path} is not a training checkpoint; start a new run with another --out")
