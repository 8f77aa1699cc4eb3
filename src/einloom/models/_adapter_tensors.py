"""Which part of a model each tensor in an adapter's file belongs to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from einloom._errors import CheckpointError
from einloom._formats.peft import PREFIX, StoredAdapter
from einloom._formats.safetensors import StoredTensor
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.lora import factor_names

OTHER_BASE = "use the base model that the adapter was trained on"

# Parts that PEFT's wrappers put into a key. A module that is saved whole has a copy, and keeps its original.
_ADAPTED, _COPY, _ORIGINAL = "base_layer", "modules_to_save", "original_module"
# VeLoRA's vector compresses activations for PEFT's backward pass, and takes no part in the result.
_TRAINING_STATE = ".lora_velora_embed"


@dataclass
class AdapterTensors:
    """An adapter's tensors under the names of a model's parameters."""

    factors: dict[str, StoredTensor] = field(default_factory=dict)
    weights: dict[str, StoredTensor] = field(default_factory=dict)  # whole ones
    originals: dict[str, StoredTensor] = field(default_factory=dict)  # the base's, where `weights` has a copy
    unused: list[StoredTensor] = field(default_factory=list)  # those that take no part in einloom's results


def resized_for(stored: StoredAdapter, architecture: Architecture) -> Architecture:
    """With as many tokens, or labels, as the adapter's own tables have rows."""
    shapes = {_bare(key): tensor.shape for key, tensor in stored.tensors.items()}
    for name in architecture.resizable_weights:
        for naming in architecture.namings:
            match shapes.get(naming(name)):
                case (rows, _) if rows:
                    return architecture.resized(rows)
    return architecture


def sort_tensors(stored: StoredAdapter, architecture: Architecture) -> AdapterTensors:
    factors, weights = _places(architecture)
    found = AdapterTensors()
    for key, tensor in stored.tensors.items():
        bare, parts = _bare(key), key.split(".")
        if _COPY in parts and stored.settings.texts("modules_to_save"):
            continue  # PEFT writes a copy under its plain key too, and reads only that
        if architecture.names.is_unused(bare) or key.endswith(_TRAINING_STATE):
            found.unused.append(tensor)
            continue
        if not key.startswith(PREFIX):
            refuse_tensor(tensor)
        if bare in factors:
            kind, name = found.factors, factors[bare]
        elif bare in weights:
            kind, name = found.originals if _ORIGINAL in parts else found.weights, weights[bare]
        else:
            refuse_tensor(tensor)
        if name in kind:
            raise CheckpointError(f"{tensor.path} has both {kind[name].name!r} and {key!r} for one weight; remove one")
        kind[name] = tensor
    return found


def refuse_tensor(tensor: StoredTensor) -> NoReturn:
    raise CheckpointError(
        f"{tensor.path} has {tensor.name!r}, for which neither its config nor this model has a place; {OTHER_BASE}"
    )


def _places(architecture: Architecture) -> tuple[Mapping[str, str], Mapping[str, str]]:
    """The parameter that each bare key may stand for, in any naming: the factors, and the model's own weights."""
    factors = [name for layer in architecture.adaptable_layers() for name in factor_names(layer)]
    weights = [*dict(architecture.param_shapes()), *architecture.aliases]
    return (
        {naming(name.removeprefix(PREFIX)): name for naming in architecture.namings for name in factors},
        {naming(name): name for naming in architecture.namings for name in weights},
    )


def _bare(key: str) -> str:
    parts = key.removeprefix(PREFIX).split(".")
    return ".".join(part for part in parts if part not in (_ADAPTED, _ORIGINAL))
