"""An adapter on a model: making a new one, writing it out, and folding it into the weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einloom import Tensor
from einloom._engine.stepper import Params
from einloom._errors import CheckpointError
from einloom._formats.config import Settings
from einloom._formats.deferred import Deferred, deferred
from einloom._formats.documents import Documents
from einloom._formats.gguf.architectures.experts import GATE_HALF, UP_HALF
from einloom._formats.peft import new_config, write_adapter
from einloom._formats.safetensors import StoredTensor
from einloom._records import record
from einloom.models._adapter_config import AdapterConfig
from einloom.models._adapter_stacks import stored_keys
from einloom.models._adapter_targets import listed_targets
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.lora import LowRank
from einloom.models._architecture.naming import IN_A_TOWER


@record
class Adapter:
    """What it takes to train an adapter further, and to write it out with the names that Transformers now uses."""

    config: AdapterConfig  # as it was given
    written_config: Mapping[str, Any]
    param_names: Mapping[str, str]  # from each trained tensor's name in the written file to its key in the params
    carried: Mapping[str, StoredTensor] = field(default_factory=dict)  # the others, written as they were read
    documents: Documents = field(default_factory=dict)

    @property
    def trained(self) -> frozenset[str]:
        return frozenset(self.param_names.values())

    def with_base_revision(self, base: str, revision: str | None) -> Adapter:
        """Records the revision where PEFT does, unless the config names another base, such as a local copy."""
        if revision is None or self.written_config.get("base_model_name_or_path") != base:
            return self
        return dataclasses.replace(self, written_config={**self.written_config, "revision": revision})

    def save(self, folder: Path, params: Params) -> None:
        tensors = {key: Deferred(tensor.shape, tensor.dtype, tensor.array) for key, tensor in self.carried.items()}
        tensors |= {key: deferred(params[name]) for key, name in self.param_names.items()}
        write_adapter(folder, self.written_config, tensors, self.documents)


def attach_new(
    base: str, architecture: Architecture, params: Params, rank: int, alpha: float, targets: Sequence[str], seed: int
) -> tuple[Adapter, Architecture, Params]:
    """An adapter that changes nothing yet."""
    layers, current = architecture.adaptable_layers(), architecture.namings[0]
    modules, parameters = listed_targets(architecture, targets)
    inputs_first = any(layer.inputs_first and not layer.experts for layer in layers)
    settings = new_config(base, rank, alpha, modules, fan_in_fan_out=inputs_first)
    if parameters:
        settings = settings.with_values(target_parameters=parameters)
    if architecture.is_multimodal:  # PEFT would look for the towers' factors too
        settings = settings.with_values(exclude_modules=IN_A_TOWER)
    require_whole_stacks(architecture, settings)
    config = AdapterConfig(settings, current)
    updates = config.updates(layers)
    rng = np.random.default_rng(seed)
    factors = {name: factor for update in updates.values() for name, factor in update.initial(rng).items()}
    keys = {name: current(name) for name in factors} | stored_keys(updates.values(), current)
    adapter = Adapter(config, config.settings.values, {key: name for name, key in keys.items()})
    return adapter, dataclasses.replace(architecture, updates=updates), params | factors


def require_whole_stacks(architecture: Architecture, settings: Settings) -> None:
    """PEFT has one pair of factors for the gates and `up`, which a GGUF file may make us hold as two stacks."""
    stacks = [layer.weight for layer in architecture.matrices() if layer.experts]
    wholes = [name.removesuffix(GATE_HALF) for name in stacks if name.endswith(GATE_HALF)]
    names = [
        f".{naming(name + half)}"
        for name in wholes
        for half in ("", GATE_HALF, UP_HALF)
        for naming in architecture.namings
    ]
    if any(name.endswith(f".{end}") for end in settings.texts("target_parameters") for name in names):
        raise CheckpointError(
            "the experts' gate_up_proj cannot be adapted in this GGUF file, whose ffn_gate_exps and ffn_up_exps "
            "differ in type; use another file of the model, or its checkpoint"
        )


def fold(architecture: Architecture, params: Params) -> tuple[Architecture, dict[str, Deferred]]:
    """The plain architecture and weights that compute the same. Each is worked out only when it is read."""
    if tied_layers(architecture) & set(architecture.updates):
        architecture, params = untied(architecture, params)
    plain = dataclasses.replace(architecture, updates={})
    shapes = dict(plain.param_shapes())

    def whole(name: str) -> Tensor:
        """A matrix from a GGUF file may be held with its inputs split: see `_params.SWAPPED_DEPTH`."""
        weight, axes = params[name], shapes[name]
        return weight if weight.ndim == len(axes) else weight.merge_axes(tuple(weight.sizes)[1:], list(axes)[1])

    def unchanged(name: str) -> NDArray[Any]:
        return deferred(whole(name)).read()

    def folded(name: str, update: LowRank) -> NDArray[np.float32]:
        return update.folded_into(whole(name), params).numpy()

    weights = {
        name: Deferred(tuple(axes.values()), params[name].dtype, partial(unchanged, name))
        for name, axes in shapes.items()
    }
    for update in architecture.updates.values():
        name = update.layer.weight
        weights[name] = Deferred(weights[name].shape, np.dtype(np.float32), partial(folded, name, update))
    return plain, weights


def tied_layers(architecture: Architecture) -> set[str]:
    return {name.removesuffix(".weight") for pair in architecture.aliases.items() for name in pair}


def untied(architecture: Architecture, params: Params) -> tuple[Architecture, Params]:
    copies = {alias: params[name] for alias, name in architecture.aliases.items()}
    return architecture.untied(), params | copies
