"""What a run was started from, by which it is known when it resumes."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from einloom._errors import CheckpointError
from einloom._tensor.borrowing import borrowed
from einloom._training.data.dataset import Dataset
from einloom._training.settings import RunSettings
from einloom.models._model import Model

STARTED = "started"  # the time that the chat template was told, if it asks

_WHY_OTHER_DATA = (
    ": it gives other tokens or labels, because the file, the tokenizer or the chat template has changed, "
    "or because this version of einloom corrects what an earlier one learnt from it"
)


def sources_of(
    model: Model[Any], settings: RunSettings, data: Dataset[Any], held_out: Dataset[Any] | None
) -> dict[str, str]:
    sources = {
        "model": model._checkpoint.fingerprint() + (model._quantize or ""),
        "precision": model._architecture.precision,
        "data": data.fingerprint(),
        "adapter": json.dumps(model._adapter and model._adapter.config.settings.values, sort_keys=True),
    }
    unknown = model._replaced & model._params.keys()
    if model._adapter and settings.beta:  # it stays the run's reference
        unknown |= model._adapter.trained
    if unknown:
        digest = hashlib.sha256()
        for name in sorted(unknown):
            digest.update(borrowed(model._params[name]).tobytes())
        sources["set of starting weights"] = digest.hexdigest()
    if settings.keep_best and held_out is not None:
        sources["held-out data"] = held_out.fingerprint()
    return sources


def require_same_sources(sources: dict[str, str], stored: dict[str, str], folder: Path) -> None:
    stored = {"precision": "float32"} | stored
    for name in sources | stored:
        if name != STARTED and sources.get(name) != stored.get(name):
            why = _WHY_OTHER_DATA if name == "data" else ""
            raise CheckpointError(
                f"the {name} is not the one that the run in {folder} started with{why}; "
                "give the same again, or start a new run with another --out"
            )
