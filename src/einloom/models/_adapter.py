"""Putting an adapter on an architecture, a stored one or a new one, and folding it into the weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from einloom._engine.stepper import Params
from einloom._errors import ArgumentError, CheckpointError
from einloom._formats.deferred import Deferred, deferred
from einloom._formats.peft import ALL_LINEAR, PREFIX, StoredAdapter, new_config, write_adapter
from einloom.models._adapter_config import AdapterConfig
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.lora import LowRank
from einloom.models._params import stored_weight

_OTHER_BASE = "use the base model that the adapter was trained on"


@dataclass(frozen=True)
class Adapter:
    """What it takes to train an adapter further and to write it out again."""

    config: AdapterConfig
    param_names: Mapping[str, str]  # from each tensor's name in the adapter's file to its key in the params
    trained: frozenset[str]

    def save(self, folder: Path, params: Params) -> None:
        tensors = {stored: deferred(params[name]) for stored, name in self.param_names.items()}
        write_adapter(folder, self.config.settings.values, tensors)


def attach_stored(
    stored: StoredAdapter, architecture: Architecture, params: Params
) -> tuple[Adapter, Architecture, Params]:
    """Whole weights that the adapter carries, such as `modules_to_save`, take the place of the base model's."""
    config = AdapterConfig(stored.settings)
    ends = _tied_layers(architecture)
    if any(config.saves_whole(end) or config.targets(end, in_block=False) for end in ends):
        config.settings.allow_only("ensure_weight_tying", False)
    if any(map(config.saves_whole, ends)):
        architecture, params = _untied(architecture, params)
    architecture = dataclasses.replace(architecture, updates=_updates(config, architecture))

    shapes, params = dict(architecture.param_shapes()), dict(params)
    factors = [name for update in architecture.updates.values() for name in update.shapes()]
    whole = [name for name in shapes if name not in factors and config.saves_whole(name.rpartition(".")[0])]
    names = {}
    for key, tensor in stored.tensors.items():
        if architecture.is_other_head(key.removeprefix(PREFIX)):
            continue
        name = key if key in shapes else key.removeprefix(PREFIX).replace(".base_layer.", ".")
        name = names[key] = architecture.aliases.get(name, name)
        if name not in shapes or not key.startswith(PREFIX):
            raise CheckpointError(
                f"{tensor.path} has {key!r}, for which neither its config nor this model has a place; {_OTHER_BASE}"
            )
        params[name] = stored_weight(tensor, shapes[name], "this model with the adapter's config", _OTHER_BASE)
    if missing := sorted({*factors, *whole} - set(names.values())):
        raise CheckpointError(f"{stored.folder} lacks {missing[0]!r}, which its config calls for; {_OTHER_BASE}")
    if not names:
        raise CheckpointError(f"{stored.folder} adapts none of this model's layers; {_OTHER_BASE}")
    biases = [name for name in names.values() if name.endswith(".bias")]
    return Adapter(config, names, frozenset([*factors, *whole, *biases])), architecture, params


def attach_new(
    base: str, architecture: Architecture, params: Params, rank: int, alpha: float, targets: Sequence[str], seed: int
) -> tuple[Adapter, Architecture, Params]:
    """An adapter that changes nothing yet. `targets` are ends of layers' names, or "all-linear" for the blocks'."""
    layers = list(architecture.matrices())
    in_blocks = [layer.name.rpartition(".")[2] for layer in layers if layer.in_block]
    ends = sorted({end for target in targets for end in (in_blocks if target == ALL_LINEAR else [target])})
    for end in ends:
        if not any(f".{layer.name}".endswith(f".{end}") for layer in layers):
            choices = ", ".join(dict.fromkeys(layer.name.rpartition(".")[2] for layer in layers))
            raise ArgumentError(f"the LoRA target {end!r} names no layer of this model; choose among {choices}")
    inputs_first = any(layer.inputs_first for layer in layers)
    config = AdapterConfig(new_config(base, rank, alpha, ends, fan_in_fan_out=inputs_first))
    updates = _updates(config, architecture)
    rng = np.random.default_rng(seed)
    factors = {name: factor for update in updates.values() for name, factor in update.initial(rng).items()}
    adapter = Adapter(config, {name: name for name in factors}, frozenset(factors))
    return adapter, dataclasses.replace(architecture, updates=updates), params | factors


def fold(architecture: Architecture, params: Params) -> tuple[Architecture, dict[str, Deferred]]:
    """The plain architecture and weights that compute the same. Each is worked out only when it is read."""
    if _tied_layers(architecture) & set(architecture.updates):
        architecture, params = _untied(architecture, params)
    plain = dataclasses.replace(architecture, updates={})
    weights = {name: deferred(params[name]) for name, _ in plain.param_shapes()}

    def folded(name: str, update: LowRank) -> NDArray[np.float32]:
        return update.folded_into(params[name], params).numpy()

    for layer, update in architecture.updates.items():
        name = f"{layer}.weight"
        weights[name] = Deferred(weights[name].shape, np.dtype(np.float32), partial(folded, name, update))
    return plain, weights


def _updates(config: AdapterConfig, architecture: Architecture) -> dict[str, LowRank]:
    return {
        layer.name: LowRank(layer, config.rank(layer.name), config.scale(layer.name))
        for layer in architecture.matrices()
        if config.targets(layer.name, layer.in_block)
    }


def _tied_layers(architecture: Architecture) -> set[str]:
    return {name.removesuffix(".weight") for pair in architecture.aliases.items() for name in pair}


def _untied(architecture: Architecture, params: Params) -> tuple[Architecture, Params]:
    copies = {alias: params[name] for alias, name in architecture.aliases.items()}
    return architecture.untied(), params | copies
