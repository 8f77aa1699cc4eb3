"""A LoRA adapter as PEFT stores it: its two files, its options and the names of its tensors."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.config import Settings
from einloom._formats.files import as_path, parse_object, read_document, replacing
from einloom._formats.safetensors import Deferred, StoredTensor, read_tensor_file, write_tensor_file
from einloom._text import sandbox

# What PEFT puts before the base model's own names.
PREFIX = "base_model.model."
ALL_LINEAR = "all-linear"

_UNIMPLEMENTED = (
    "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias", "megatron_config",
    "monteclora_config", "target_parameters", "trainable_token_indices", "use_bdlora", "use_dora", "use_qalora",
)  # fmt: skip
_UNDERSTOOD = (
    "alpha_pattern", "ensure_weight_tying", "exclude_modules", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "modules_to_save", "rank_pattern", "target_modules", "use_rslora",
    # These leave a trained adapter's mathematics alone. The factors' shapes do not depend on fan_in_fan_out.
    "auto_mapping", "corda_config", "eva_config", "fan_in_fan_out", "inference_mode", "loftq_config",
    "runtime_config", "velora_config",
)  # fmt: skip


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


@dataclass(frozen=True)
class StoredAdapter:
    folder: Path
    config: AdapterConfig
    tensors: Mapping[str, StoredTensor]


def new_config(base: str, rank: int, alpha: float, targets: list[str], fan_in_fan_out: bool) -> AdapterConfig:
    values = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": int(alpha) if float(alpha).is_integer() else alpha,
        "lora_dropout": 0.0,
        "target_modules": targets,
        "fan_in_fan_out": fan_in_fan_out,
        "bias": "none",
        "inference_mode": True,
    }
    return AdapterConfig(Settings(values, "the new adapter"))


def open_adapter(source: object) -> StoredAdapter:
    folder = as_path(source, "adapter")
    if source == "" or not folder.is_dir():
        raise CheckpointError(f"there is no adapter folder {source}; give the folder with {file_names.ADAPTER_CONFIG}")
    config, weights = folder / file_names.ADAPTER_CONFIG, folder / file_names.ADAPTER_WEIGHTS
    if not config.is_file():
        what = (
            "a whole model; give it as the model" if (folder / file_names.CONFIG).exists() else "not a finished adapter"
        )
        raise CheckpointError(f"{source} has no {file_names.ADAPTER_CONFIG}: it is {what}")
    settings = Settings(parse_object(read_document(config), config), config)
    _refuse_other_mathematics(settings)
    if not weights.is_file() and (folder / "adapter_model.bin").exists():
        raise CheckpointError(
            f"{source} has its weights only as a pickle (adapter_model.bin), which could run code and is never opened; "
            "if you trust it, load it in PEFT and call save_pretrained() to write safetensors"
        )
    return StoredAdapter(folder, AdapterConfig(settings), read_tensor_file(weights).tensors)


def write_adapter(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Deferred]) -> None:
    """Each file is replaced in one step, the config last."""
    write_tensor_file(folder / file_names.ADAPTER_WEIGHTS, tensors, {"format": "pt"})
    with replacing(folder / file_names.ADAPTER_CONFIG) as scratch:
        scratch.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _refuse_other_mathematics(settings: Settings) -> None:
    settings.text("peft_type")
    settings.allow_only("peft_type", "LORA")
    # The other initialisations (PiSSA, OLoRA, LoftQ and their like) also rewrite the base model's weights.
    settings.allow_only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    for key, value in settings.values.items():
        # A switch from a later PEFT that is turned on may well change the result.
        unknown_switch = key not in _UNDERSTOOD and isinstance(value, bool | dict | list)
        if value and (key in _UNIMPLEMENTED or unknown_switch):
            settings.unsupported(key, "fold the adapter in with PEFT's merge_and_unload(), and load the result")
