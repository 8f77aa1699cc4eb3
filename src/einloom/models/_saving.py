"""Writing a model as a checkpoint, with each weight under the name and in the form that its source had."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.deferred import Deferred
from einloom._formats.experts import apart, as_mxfp4
from einloom._storage.quantised_storage import InBlocks
from einloom.models._adapter import fold
from einloom.models._architecture.decoder import Decoder
from einloom.models._params import Mapped


def save_folder(checkpoint: Checkpoint, folder: Path, model: Mapped, dtype: np.dtype[Any] | None) -> None:
    plain, folded = fold(model.architecture, model.params)
    in_blocks = _mxfp4_stacks(checkpoint, model)
    weights = {name: Deferred(head.shape, head.dtype, head.array) for name, head in model.other_heads.items()}
    weights |= {model.stored_names.get(name, name): x for name, x in folded.items() if name not in in_blocks}
    if dtype is not None:
        weights = {name: weight.astype(dtype) for name, weight in weights.items()}
    if plain.stores_experts_apart:
        weights = apart(weights)
    for name, storage in in_blocks.items():
        weights |= as_mxfp4(model.stored_names.get(name, name), storage.shape, storage.rows)
    changes = _ties(checkpoint, plain) if isinstance(plain, Decoder) else {}
    checkpoint.save(folder, weights, **changes)


def _mxfp4_stacks(checkpoint: Checkpoint, model: Mapped) -> dict[str, InBlocks]:
    """All the experts, if they came in MXFP4 and still are. As floats they would take eight times the room."""
    if "quantization_config" not in checkpoint.settings(file_names.CONFIG):
        return {}
    stacks = {}
    for layer in (layer for layer in model.architecture.matrices() if layer.experts):
        storage = model.params[layer.weight]._value.stored()
        if not (isinstance(storage, InBlocks) and storage.format.name == "mxfp4" and layer.inputs_first):
            return {}
        stacks[layer.weight] = storage
    return stacks


def _ties(checkpoint: Checkpoint, decoder: Decoder) -> dict[str, object]:
    """Under every key that the config has for it."""
    config, is_tied = checkpoint.settings(file_names.CONFIG), bool(decoder.aliases)
    changes: dict[str, object] = {"tie_word_embeddings": is_tied}
    holder = config.section("text_config") if decoder.is_multimodal else config
    own = {key: is_tied for key in ("tie_word_embeddings", "tie_embedding") if key in holder}
    return changes | ({"text_config": {**holder.values, **own}} if decoder.is_multimodal else own)
