"""The one file from which a run resumes: a tree as `el.save` writes it. docs/fine-tuning.md lists its entries."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import einloom as el
from einloom._engine.stepper import Params
from einloom._errors import CheckpointError
from einloom._records import record
from einloom._training.settings import RunSettings
from einloom.optim._optimizers import State

_VERSION = 2
_ALL_SETTINGS = list(vars(RunSettings()))
_SETTINGS_BY_VERSION = {1: set(_ALL_SETTINGS[: _ALL_SETTINGS.index("method")]), 2: set(_ALL_SETTINGS)}


class BestSoFar(NamedTuple):
    """The weights that did best on the held-out data."""

    step: int
    badness: float
    trained: Params


@record
class TrainingCheckpoint:
    settings: RunSettings
    # The precision, a fingerprint for the model, the data and the adapter's config, and the time if a template asks.
    sources: dict[str, str]
    step: int = 0
    # None at step 0, where they follow from the rest.
    trained: Params | None = None
    optimizer: State | None = None
    best: BestSoFar | None = None

    def write(self, path: Path) -> None:
        el.save(path, {"version": _VERSION, **vars(self), "best": self.best and self.best._asdict()})


def read_checkpoint(path: Path) -> TrainingCheckpoint:
    match tree := el.load(path):
        case {"version": int(version)} if version > _VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this einloom reads up to {_VERSION}; upgrade einloom"
            )
        case {
            "version": int(version),
            "settings": dict(settings),
            "sources": dict(sources),
            "step": int(step),
            "trained": dict() | None as trained,
            "optimizer": dict() | None as optimizer,
        }:
            has_its_settings = set(settings) == _SETTINGS_BY_VERSION.get(version)
            has_its_state = all((part is None) == (step == 0) for part in (trained, optimizer))
            if has_its_settings and has_its_state:
                best = _best(tree.get("best"), path)
                return TrainingCheckpoint(RunSettings(**settings), sources, step, trained, optimizer, best)
    raise _not_a_checkpoint(path)


def _best(entry: Any, path: Path) -> BestSoFar | None:
    match entry:
        case None:
            return None
        case {"step": int(step), "badness": float(badness), "trained": dict(trained)}:
            return BestSoFar(step, badness, trained)
    raise _not_a_checkpoint(path)


def _not_a_checkpoint(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is not a training checkpoint; start a new run with another --out")
