"""PEFT's keys for the factors of stacks of experts.

It names them after the stacks' module, and wraps that once for each adapted stack, the first innermost:

    mlp.experts.gate_up_proj.lora_A.weight    is stored as    mlp.experts.base_layer.lora_A.weight
    mlp.experts.down_proj.lora_A.weight                       mlp.experts.lora_A.weight
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from einloom._formats.peft import PREFIX, StoredAdapter
from einloom.families._layer import Layer
from einloom.models._adapter_config import AdapterConfig
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.lora import LowRank, factor_names
from einloom.models._architecture.naming import Naming


def stored_keys(updates: Iterable[LowRank], naming: Naming) -> dict[str, str]:
    """From the names of the stacks' factors among a model's parameters to their keys in a file."""
    in_module: dict[str, list[Layer]] = defaultdict(list)
    for layer in (update.layer for update in updates if update.layer.experts):
        in_module[naming(layer.weight).rpartition(".")[0]].append(layer)
    return {
        name: f"{PREFIX}{module}{'.base_layer' * depth}.{factor}.weight"
        for module, layers in in_module.items()
        for depth, layer in enumerate(reversed(layers))
        for name, factor in zip(factor_names(layer), ("lora_A", "lora_B"))
    }


def with_plain_keys(stored: StoredAdapter, architecture: Architecture) -> StoredAdapter:
    """With the stacks' factors under their layers' names, like any others."""
    stacks = [layer for layer in architecture.adaptable_layers() if layer.experts]
    plain: dict[str, str] = {}
    for naming in architecture.namings:
        updates = AdapterConfig(stored.settings, naming).updates(stacks)
        plain |= {key: naming(name) for name, key in stored_keys(updates.values(), naming).items()}
    return replace(stored, tensors={plain.get(key, key): tensor for key, tensor in stored.tensors.items()})
