"""A LoRA adapter as PEFT stores it: its two files, its options and the names of its tensors."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.config import Settings
from einloom._formats.deferred import Deferred
from einloom._formats.files import as_path, parse_object, read_document, replacing
from einloom._formats.safetensors import StoredTensor, read_tensor_file, write_tensor_file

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
class StoredAdapter:
    folder: Path
    settings: Settings
    tensors: Mapping[str, StoredTensor]


def new_config(base: str, rank: int, alpha: float, targets: list[str], fan_in_fan_out: bool) -> Settings:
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
    return Settings(values, "the new adapter")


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
    return StoredAdapter(folder, settings, read_tensor_file(weights).tensors)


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
