"""Which layers an adapter's config updates, and with what rank and scale."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, cast

from einloom._formats.config import Settings
from einloom._formats.peft import ALL_LINEAR
from einloom._records import record
from einloom._text import sandbox
from einloom.families._layer import Layer
from einloom.models._architecture.lora import LowRank
from einloom.models._architecture.naming import Naming, ends_with

_PARAMETERS = "target_parameters"
_PLAIN_NAME = re.compile(r"[\w.]+")


@record
class AdapterConfig:
    """adapter_config.json. The methods take an architecture's names, and `naming` gives those that the config uses."""

    settings: Settings
    naming: Naming

    @property
    def trains_up(self) -> bool:
        """MiCA keeps each B as it was initialised."""
        return self.settings.values.get("init_lora_weights") != "mica"

    def updates(self, layers: Sequence[Layer]) -> dict[str, LowRank]:
        return {layer.name: self._update(layer) for layer in layers if self._targets(layer)}

    def saves_whole(self, weight: str) -> bool:
        """Whether the adapter has its own copy of the weight's module, or of one that contains it."""
        module = self._module_of(weight)
        return any(f".{saved}." in f".{module}." for saved in self.settings.texts("modules_to_save"))

    def once_saved_whole(self, weight: str) -> bool:
        """Earlier versions of PEFT also copied a module whose name merely ends so, as "input_layernorm" in "norm"."""
        module = self._module_of(weight)
        return any(f"{saved}." in f"{module}." for saved in self.settings.texts("modules_to_save"))

    def values_for(self, naming: Naming, layers: Sequence[Layer], weights: Collection[str]) -> dict[str, Any]:
        """Settings that mean the same in another naming: these if they do, and else every module spelled out."""
        values, other = dict(self.settings.values), replace(self, naming=naming)
        if naming == self.naming:
            return values
        if (updates := self.updates(layers)) != other.updates(layers):
            values |= dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern"])
            bare = [update.layer for update in updates.values() if update.layer.is_bare]
            values["target_modules"] = sorted(naming(name) for name in updates if updates[name].layer not in bare)
            if bare:
                values[_PARAMETERS] = sorted(naming(layer.weight) for layer in bare)
            for key in ("rank_pattern", "alpha_pattern"):
                overrides = {
                    other._name_of(x.layer): self._override(key, self._name_of(x.layer)) for x in updates.values()
                }
                values[key] = {re.escape(name): table.values[end] for name, (table, end) in overrides.items() if end}
        if (whole := set(filter(self.saves_whole, weights))) != set(filter(other.saves_whole, weights)):
            values["modules_to_save"] = sorted(set(map(other._module_of, whole)))
        return values

    def _update(self, layer: Layer) -> LowRank:
        name = self._name_of(layer)
        ranks, key = self._override("rank_pattern", name)
        rank = self.settings.size("r", 8) if key is None else ranks.size(key)
        alphas, key = self._override("alpha_pattern", name)
        alpha = self.settings.real("lora_alpha", 8) if key is None else alphas.real(key)
        return LowRank(layer, rank, alpha / (math.sqrt(rank) if self.settings.flag("use_rslora", False) else rank))

    def _name_of(self, layer: Layer) -> str:
        """That which PEFT matches its patterns with."""
        return self.naming(layer.weight if self._targets_parameter(layer) else layer.name)

    def _targets_parameter(self, layer: Layer) -> bool:
        name = self.naming(layer.weight)
        return not layer.is_embedding and any(ends_with(name, end) for end in self.settings.texts(_PARAMETERS))

    def _targets(self, layer: Layer) -> bool:
        if self._targets_parameter(layer):
            return True
        if layer.experts:
            return False
        name = self.naming(layer.name)
        if self._lists("exclude_modules", name) or self._is_kept_for_saving(layer):
            return False
        wanted = self.settings.values.get("target_modules")
        if isinstance(wanted, str):
            return (
                layer.in_block and not layer.is_bare
                if wanted.lower() == ALL_LINEAR
                else self._lists("target_modules", name)
            )
        if not self._lists("target_modules", name):
            return False
        return name in self.settings.texts("target_modules") or self._is_in_chosen_block(name)

    def _is_kept_for_saving(self, layer: Layer) -> bool:
        """For this purpose alone, PEFT reads modules_to_save as regular expressions."""
        expressions = [saved for saved in self.settings.texts("modules_to_save") if not _PLAIN_NAME.fullmatch(saved)]
        patterns = [rf"(^|.*\.){expression}($|\..*)" for expression in expressions]
        is_matched = self._first_match("modules_to_save", patterns, self.naming(layer.name)) is not None
        return is_matched or self.saves_whole(f"{layer.name}.weight")

    def _is_in_chosen_block(self, name: str) -> bool:
        blocks = self.settings.integers("layers_to_transform")
        if not blocks:
            return True
        number = re.search(r"\.(\d+)\.", name)
        if number is None or int(number[1]) not in blocks:
            return False
        given = self.settings.values.get("layers_pattern")
        stacks = [given] if isinstance(given, str) else self.settings.texts("layers_pattern")
        patterns = [rf"(.*\.)?({stack})\.\d+\..*" for stack in stacks if stack]
        return not patterns or self._first_match("layers_pattern", patterns, name) is not None

    def _module_of(self, weight: str) -> str:
        return self.naming(weight).rpartition(".")[0]

    def _lists(self, key: str, name: str) -> bool:
        if isinstance(pattern := self.settings.values.get(key), str):
            return self._first_match(key, [pattern], name) is not None
        return any(ends_with(name, end) for end in self.settings.texts(key))

    def _override(self, key: str, name: str) -> tuple[Settings, str | None]:
        table = self.settings.section(key)
        found = self._first_match(key, [rf"(.*\.)?({end})" for end in table.values], name)
        return table, None if found is None else list(table.values)[found]

    def _first_match(self, key: str, patterns: list[str], name: str) -> int | None:
        outcome, found = sandbox.ask("first match", patterns, name) if patterns else ("done", None)
        if outcome != "done":
            self.settings.invalid(key, f"made of valid regular expressions ({found})")
        return cast(int | None, found)
