"""Putting a stored adapter on a model's weights, to the same effect as in PEFT."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from einloom._engine.stepper import Params
from einloom._errors import CheckpointError, warn
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.peft import PREFIX, StoredAdapter
from einloom._formats.safetensors import StoredTensor
from einloom.models._adapter import Adapter, require_whole_stacks, tied_layers, untied
from einloom.models._adapter_config import AdapterConfig
from einloom.models._adapter_stacks import stored_keys, with_plain_keys
from einloom.models._adapter_tensors import OTHER_BASE, AdapterTensors, refuse_tensor, resized_for, sort_tensors
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.lora import LowRank
from einloom.models._params import Mapped, same_values, stored_weight

# The weights of an encoder's other heads that no longer fit once its vocabulary is resized.
_OF_EACH_TOKEN = (
    "decoder.weight",
    "decoder.bias",
    "predictions.bias",
    "lm_head.bias",
    "projector.weight",
    "projector.bias",
)


class _Reading(NamedTuple):
    """What a config calls for, if it is read in one naming."""

    config: AdapterConfig
    updates: dict[str, LowRank]
    copies: set[str]  # the weights of modules_to_save

    @property
    def factors(self) -> set[str]:
        return {name for update in self.updates.values() for name in update.shapes()}


def adapt_params(checkpoint: Checkpoint, stored: StoredAdapter, mapped: Mapped) -> tuple[Adapter, Checkpoint, Mapped]:
    """The base model's weights with the adapter's on top, and the checkpoint with a config that describes them.

    Those that the adapter leaves alone are the very same tensors.
    """
    adapter, architecture, params = _attach(stored, mapped.architecture, mapped.params)
    heads = mapped.other_heads
    if architecture.resizable_rows != mapped.architecture.resizable_rows:
        checkpoint = checkpoint.with_config(architecture.size_settings(checkpoint.settings(file_names.CONFIG)))
        heads = {name: head for name, head in heads.items() if not name.endswith(_OF_EACH_TOKEN)}
    return adapter, checkpoint, Mapped(architecture, params, mapped.stored_names, heads)


def _attach(stored: StoredAdapter, architecture: Architecture, params: Params) -> tuple[Adapter, Architecture, Params]:
    """Whole weights that the adapter carries, such as `modules_to_save`, take the place of the base model's."""
    stored = with_plain_keys(stored, architecture)
    require_whole_stacks(architecture, stored.settings)
    base, architecture = architecture, resized_for(stored, architecture)
    tensors = sort_tensors(stored, architecture)
    reading = _best_reading(stored, architecture, tensors)
    ends = tied_layers(architecture)
    copies_an_end = any(f"{end}.weight" in reading.copies for end in ends)
    if copies_an_end or ends & set(reading.updates):
        stored.settings.allow_only("ensure_weight_tying", False)
    _require_match(stored, reading, tensors)

    # What replaces a base weight reaches both ends of a tie, and a copy only its own.
    copies = {name: tensors.weights[name] for name in reading.copies}
    replaced = tensors.originals | {name: tensor for name, tensor in tensors.weights.items() if name not in copies}
    if _were_trained_apart(architecture, replaced):
        architecture, params = untied(architecture, params)
    params = params | _loaded(architecture, replaced)
    if copies_an_end:
        architecture, params = untied(architecture, params)
    architecture = replace(architecture, updates=reading.updates)
    params = params | _loaded(architecture, copies | tensors.factors)
    if architecture.resizable_rows != base.resizable_rows:
        params = params | _cut_tables(stored, architecture, params)
        _warn_of_unread_vocabulary(stored)
    return _adapter(stored, architecture, reading, tensors), architecture, params


def _best_reading(stored: StoredAdapter, architecture: Architecture, tensors: AdapterTensors) -> _Reading:
    """An adapter does not say which version of Transformers named its modules, but its tensors show it."""
    layers, weights = architecture.adaptable_layers(), _weight_names(architecture)

    def read(config: AdapterConfig) -> _Reading:
        copies = {*filter(config.saves_whole, weights), *filter(config.once_saved_whole, tensors.weights)}
        return _Reading(config, config.updates(layers), copies)

    def merit(reading: _Reading) -> tuple[bool, int, int]:
        fits = reading.factors == set(tensors.factors) and reading.copies <= set(tensors.weights)
        names = (name.removeprefix(PREFIX) for name in (*tensors.factors, *tensors.weights))
        spelled_alike = sum(PREFIX + reading.config.naming(name) in stored.tensors for name in names)
        return fits, len(reading.copies & set(tensors.weights)), spelled_alike

    return max((read(AdapterConfig(stored.settings, naming)) for naming in architecture.namings), key=merit)


def _require_match(stored: StoredAdapter, reading: _Reading, tensors: AdapterTensors) -> None:
    factors = reading.factors
    for name, tensor in tensors.factors.items():
        if name not in factors:
            refuse_tensor(tensor)
    if missing := sorted((factors - set(tensors.factors)) | (reading.copies - set(tensors.weights))):
        key = PREFIX + reading.config.naming(missing[0].removeprefix(PREFIX))
        raise CheckpointError(f"{stored.folder} lacks {key!r}, which its config calls for; {OTHER_BASE}")
    if not (tensors.factors or tensors.weights):
        raise CheckpointError(f"{stored.folder} adapts none of this model's layers; {OTHER_BASE}")


def _were_trained_apart(architecture: Architecture, replaced: Mapping[str, StoredTensor]) -> bool:
    pairs = [pair for pair in architecture.aliases.items() if set(pair) <= set(replaced)]
    return not all(same_values(replaced[alias], replaced[name]) for alias, name in pairs)


def _loaded(architecture: Architecture, tensors: Mapping[str, StoredTensor]) -> Params:
    shapes, params = dict(architecture.param_shapes()), {}
    for given, tensor in tensors.items():
        name = architecture.aliases.get(given, given)
        params[name] = stored_weight(tensor, shapes[name], "this model with the adapter's config", OTHER_BASE)
    return params


def _cut_tables(stored: StoredAdapter, architecture: Architecture, params: Params) -> Params:
    """The base's tables that a resized adapter left out. Rows can be dropped, but new ones were drawn at random."""
    cut = {}
    for name, axes in architecture.param_shapes():
        if name in params and params[name].size == math.prod(axes.values()):
            continue
        axis, rows = next(iter(axes.items()))
        if axis != "vocab" or params[name].shape[0] < rows:
            raise CheckpointError(
                f"{stored.folder} resizes the model to {axis}={rows}, but lacks {name!r} in that size, whose new rows "
                "cannot be known; train with that layer among modules_to_save, so that PEFT stores it"
            )
        cut[name] = params[name][{axis: slice(rows)}]
    return cut


def _warn_of_unread_vocabulary(stored: StoredAdapter) -> None:
    if file_names.TOKENIZER in stored.documents or file_names.ADDED_TOKENS in stored.documents:
        return
    if unread := [name for name in file_names.VOCABULARIES if (stored.folder / name).is_file()]:
        warn(
            f"{stored.folder} changes the vocabulary, but has only {unread[0]}, which is not read; to use its tokens, "
            f"write {file_names.TOKENIZER} there with Transformers' AutoTokenizer.save_pretrained()"
        )


def _adapter(stored: StoredAdapter, architecture: Architecture, reading: _Reading, tensors: AdapterTensors) -> Adapter:
    config, current = reading.config, architecture.namings[0]
    frozen = set() if config.trains_up else {update.up for update in reading.updates.values()}
    biases = [name for name in tensors.weights if name.endswith(".bias")]
    trained = {*reading.factors, *reading.copies, *biases} - frozen
    held = tensors.factors | tensors.weights
    others = {current(tensor.name): tensor for tensor in (*tensors.originals.values(), *tensors.unused)}
    keys = {name: current(tensor.name) for name, tensor in held.items()} | stored_keys(
        reading.updates.values(), current
    )
    return Adapter(
        config=config,
        written_config=config.values_for(current, architecture.adaptable_layers(), _weight_names(architecture)),
        param_names={keys[name]: name for name in trained},
        carried={keys[name]: tensor for name, tensor in held.items() if name not in trained} | others,
        documents=stored.documents,
    )


def _weight_names(architecture: Architecture) -> list[str]:
    return [*dict(replace(architecture, updates={}).param_shapes()), *architecture.aliases]
