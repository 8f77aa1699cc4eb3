"""From the layers that a user asks to adapt to the lists in which PEFT will look for them."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._errors import ArgumentError
from einloom._formats.peft import ALL_LINEAR
from einloom.families._layer import Layer
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.naming import Naming, ends_with

EXPERTS = "experts"
_OF_AN_MLP = ("gate_proj", "up_proj", "down_proj")


def listed_targets(architecture: Architecture, targets: Sequence[str]) -> tuple[list[str], list[str]]:
    """`target_modules` and `target_parameters`.

    A target is the end of a layer's name, "all-linear" for the blocks' linear layers, or "experts" for their stacks.
    """
    layers, current = architecture.adaptable_layers(), architecture.namings[0]
    plain, bare = [x for x in layers if not x.is_bare], [x for x in layers if x.is_bare]
    has_experts = any(layer.experts for layer in layers)
    modules, parameters = set(), set()
    for target in targets:
        if target == ALL_LINEAR:
            modules |= {_end(current(layer.name), has_experts) for layer in plain if layer.in_block}
        elif found := [layer for layer in plain if ends_with(current(layer.name), target)]:
            is_unclear = has_experts and target in _OF_AN_MLP
            modules |= {_end(current(layer.name), has_experts) for layer in found} if is_unclear else {target}
        elif found := [layer for layer in plain if ends_with(layer.name, target)]:  # as the checkpoint spells it
            modules |= {current(layer.name) for layer in found}
        elif found := [layer for layer in bare if _names_bare(target, layer, current)]:
            parameters |= {current(layer.weight) for layer in found}
        else:
            choices = ", ".join(dict.fromkeys(EXPERTS if x.experts else _end(current(x.name), False) for x in layers))
            raise ArgumentError(f"the LoRA target {target!r} names no layer of this model; choose among {choices}")
    return sorted(modules), sorted(parameters)


def _end(name: str, has_experts: bool) -> str:
    """Its last part. PEFT would take that of an MLP's layer to mean the experts too, so it then gets two."""
    parts = name.split(".")
    return ".".join(parts[-2:]) if has_experts and parts[-1] in _OF_AN_MLP else parts[-1]


def _names_bare(target: str, layer: Layer, current: Naming) -> bool:
    if target == EXPERTS:
        return bool(layer.experts)
    return ends_with(current(layer.name), target) or ends_with(layer.name, target)
