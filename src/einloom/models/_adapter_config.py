"""Which layers an adapter's config updates, and with what rank and scale."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import cast

from einloom._formats.config import Settings
from einloom._formats.peft import ALL_LINEAR
from einloom._text import sandbox


@dataclass(frozen=True)
class AdapterConfig:
    """adapter_config.json. A `layer` is a module's dotted name in the base model."""

    settings: Settings

    def rank(self, layer: str) -> int:
        ranks, key = self._override("rank_pattern", layer)
        return self.settings.size("r", 8) if key is None else ranks.size(key)

    def scale(self, layer: str) -> float:
        alphas, key = self._override("alpha_pattern", layer)
        alpha = self.settings.real("lora_alpha", 8) if key is None else alphas.real(key)
        rank = self.rank(layer)
        return alpha / (math.sqrt(rank) if self.settings.flag("use_rslora", False) else rank)

    def targets(self, layer: str, in_block: bool) -> bool:
        if self._lists("exclude_modules", layer) or self.saves_whole(layer):
            return False
        wanted = self.settings.values.get("target_modules")
        if isinstance(wanted, str):
            return in_block if wanted.lower() == ALL_LINEAR else self._lists("target_modules", layer)
        if not self._lists("target_modules", layer):
            return False
        blocks = self.settings.integers("layers_to_transform")
        if not blocks or layer in self.settings.texts("target_modules"):
            return True
        number = re.search(r"\.(\d+)\.", layer)
        return number is not None and int(number[1]) in blocks

    def saves_whole(self, module: str) -> bool:
        """Whether the adapter has its own copy of the module, or of one that contains it."""
        parts = module.split(".")
        enclosing = [".".join(parts[: i + 1]) for i in range(len(parts))]
        return any(name.endswith(saved) for saved in self.settings.texts("modules_to_save") for name in enclosing)

    def _lists(self, key: str, layer: str) -> bool:
        if isinstance(pattern := self.settings.values.get(key), str):
            return self._first_match(key, [pattern], layer) is not None
        return any(f".{layer}".endswith(f".{name}") for name in self.settings.texts(key))

    def _override(self, key: str, layer: str) -> tuple[Settings, str | None]:
        table = self.settings.section(key)
        found = self._first_match(key, [rf"(.*\.)?({end})" for end in table.values], layer)
        return table, None if found is None else list(table.values)[found]

    def _first_match(self, key: str, patterns: list[str], layer: str) -> int | None:
        outcome, found = sandbox.ask("first match", patterns, layer) if patterns else ("done", None)
        if outcome != "done":
            self.settings.invalid(key, f"made of valid regular expressions ({found})")
        return cast(int | None, found)
