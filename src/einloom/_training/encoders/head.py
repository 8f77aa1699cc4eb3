"""Making a classifier of a model, with as much of its own head as still serves."""

from __future__ import annotations

from typing import Any

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._engine.stepper import Params
from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.documents import as_document
from einloom._training.encoders.body import body_of, for_task
from einloom._training.encoders.labels import HeadLabels
from einloom._training.settings import RunSettings
from einloom._training.trainable import trainable
from einloom.models._architecture.encoder import Encoder
from einloom.models._classifier_head import as_named_classifier
from einloom.models._params import stored_weight
from einloom.models._text_encoder import TextEncoder
from einloom.models._whole_texts import WholeTextModel

_SPREAD = 0.02  # of a new matrix, as in Transformers
_HEAD_STREAM = 1  # keeps the head's random numbers apart from the adapter's


def trainable_classifier(model: WholeTextModel[Any], labels: HeadLabels, settings: RunSettings) -> TextEncoder:
    """The head is trained whole, also under LoRA."""
    body = trainable(body_of(model, model._checkpoint), settings)
    try:
        encoder = body._architecture.with_classifier(len(labels.names))
    except CheckpointError as error:
        raise CheckpointError(f"{model._checkpoint.source} cannot learn labels: {error}") from error
    params = body._params | _head_params(model, encoder, labels.keeps_last_layer, settings.seed)
    mapped = body._mapped._replace(architecture=encoder, params=params)
    checkpoint, mapped = as_named_classifier(body._checkpoint, mapped, labels.names)
    adapter = body._adapter
    if adapter is not None:
        documents = {name: content for name, content in checkpoint.documents.items() if name in adapter.documents}
        documents[file_names.ADAPTER_LABELS] = as_document({"labels": labels.names})
        adapter = for_task(adapter, encoder, documents)
    return TextEncoder._made_from(model, adapter, checkpoint, mapped)


def _head_params(model: WholeTextModel[Any], encoder: Encoder, keeps_last_layer: bool, seed: int) -> Params:
    rng = np.random.default_rng([seed, _HEAD_STREAM])
    last_layer = dict(encoder.head.layers[-1].shapes())
    params = {}
    for name, axes in encoder.head.shapes():
        own = _own_weight(model, encoder, name, axes) if keeps_last_layer or name not in last_layer else None
        params[name] = _new_weight(name, axes, rng) if own is None else own
    return params


def _own_weight(model: WholeTextModel[Any], encoder: Encoder, name: str, axes: dict[str, int]) -> Tensor | None:
    """From the model's classifier, with any adapter's update, or from another head that shares it, like a pooler."""
    if name in model._params:
        weight = model._params[name]
        updates = (update for update in model._architecture.updates.values() if update.layer.weight == name)
        return next((update.folded_into(weight, model._params) for update in updates), weight)
    for spelling in encoder.names.spellings(name):
        if (stored := model._other_heads.get(spelling)) and stored.shape == tuple(axes.values()):
            return stored_weight(stored, axes, "its config", "the two must come from the same model")
    return None


def _new_weight(name: str, axes: dict[str, int], rng: np.random.Generator) -> Tensor:
    shape = tuple(axes.values())
    if len(shape) > 1:
        values = rng.normal(0, _SPREAD, shape)
    else:
        values = np.zeros(shape) if name.endswith(".bias") else np.ones(shape)
    return el.tensor(values, names=tuple(axes), dtype="float32")
