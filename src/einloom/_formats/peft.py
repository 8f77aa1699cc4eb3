"""A LoRA adapter as PEFT stores it: its files, its options and the names of its tensors."""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any

from einloom._errors import CheckpointError, warn
from einloom._formats import file_names
from einloom._formats.config import Settings
from einloom._formats.deferred import Deferred
from einloom._formats.documents import Documents, as_document, document_names, replace_documents, write_documents
from einloom._formats.files import as_path, parse_object, read_document
from einloom._formats.gguf_names import is_gguf_name
from einloom._formats.safetensors import StoredTensor, read_tensor_file, write_tensor_file
from einloom._records import record

# What PEFT puts before the base model's own names.
PREFIX = "base_model.model."
CLASSIFIES, EMBEDS = "SEQ_CLS", "FEATURE_EXTRACTION"  # PEFT's task types
ALL_LINEAR = "all-linear"
_SET_ASIDE = "replaced-adapter"

_UNIMPLEMENTED = (
    "alora_invocation_tokens", "layer_replication", "lora_bias", "megatron_config",
    "trainable_token_indices", "use_dora", "use_qalora",
)  # fmt: skip
# Even an empty object turns one of these on, with its defaults.
_UNIMPLEMENTED_VARIANTS = ("arrow_config", "kasa_config", "monteclora_config", "use_bdlora")
# The others (PiSSA, OLoRA, CorDA, Astra, LoftQ and LoRA-GA) also rewrite the base model's weights.
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_FOLD_IT = "fold the adapter in with PEFT's merge_and_unload(), and load the result"
_UNDERSTOOD = (
    "alpha_pattern", "ensure_weight_tying", "exclude_modules", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "modules_to_save", "rank_pattern", "target_modules", "target_parameters",
    "use_rslora",
    # These leave a trained adapter's mathematics alone. The factors' shapes do not depend on fan_in_fan_out.
    "astra_config", "auto_mapping", "corda_config", "eva_config", "fan_in_fan_out", "inference_mode", "loftq_config",
    "lora_ga_config", "runtime_config", "velora_config",
)  # fmt: skip


@record
class StoredAdapter:
    folder: Path
    settings: Settings
    tensors: Mapping[str, StoredTensor]
    documents: Documents  # its own tokenizer, chat templates and the like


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
    if is_gguf_name(folder.name) and not folder.is_dir():
        raise CheckpointError(f"{source}: adapters in GGUF are not read; give the PEFT folder that it was made from")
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
    documents = {name: read_document(folder / name) for name in document_names(folder) if name != file_names.CONFIG}
    return StoredAdapter(folder, settings, read_tensor_file(weights).tensors, documents)


def write_adapter(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Deferred], documents: Documents
) -> None:
    """In place of whatever adapter the folder holds. Each file is replaced in one step, the config last."""
    write_tensor_file(folder / file_names.ADAPTER_WEIGHTS, tensors, {"format": "pt"})
    documents = {**documents, file_names.ADAPTER_CONFIG: as_document(config)}
    if (folder / file_names.CONFIG).exists():  # the other documents are then a whole model's
        write_documents(folder, documents)
    else:
        replace_documents(folder, documents, is_source=False)


def set_adapter_aside(folder: Path) -> None:
    """Move any adapter to a new subfolder, where it still opens, with a copy of its documents."""
    own = [name for name in (file_names.ADAPTER_WEIGHTS, file_names.ADAPTER_CONFIG) if (folder / name).is_file()]
    if file_names.ADAPTER_CONFIG not in own:
        return
    names = chain([_SET_ASIDE], (f"{_SET_ASIDE}-{number}" for number in count(2)))
    aside = next(folder / name for name in names if not os.path.lexists(folder / name))
    documents = [name for name in document_names(folder) if name != file_names.CONFIG]
    write_documents(aside, {name: read_document(folder / name) for name in documents})
    try:
        aside.mkdir(exist_ok=True)
        for name in own:
            (folder / name).rename(aside / name)
    except OSError as error:
        raise CheckpointError(f"cannot move the adapter in {folder}: {error.strerror}; use another folder") from error
    warn(f"the adapter in {folder} was moved to {aside}, since Transformers would apply it to the saved model")


def _refuse_other_mathematics(settings: Settings) -> None:
    settings.text("peft_type")
    settings.allow_only("peft_type", "LORA")
    settings.allow_only("bias", "none", "all", "lora_only")
    if "init_lora_weights" in settings and settings.values["init_lora_weights"] not in _INITIALISATIONS:
        settings.unsupported("init_lora_weights", f"it may have changed the base model's weights, so {_FOLD_IT}")
    for key, value in settings.values.items():
        # A switch from a later PEFT that is turned on may well change the result.
        unknown_switch = key not in _UNDERSTOOD and isinstance(value, bool | dict | list)
        is_on = bool(value) or (key in _UNIMPLEMENTED_VARIANTS and value == {})
        if is_on and (key in _UNIMPLEMENTED or key in _UNIMPLEMENTED_VARIANTS or unknown_switch):
            settings.unsupported(key, _FOLD_IT)


def is_for_classifying(adapter: StoredAdapter | None) -> bool:
    return adapter is not None and adapter.settings.values.get("task_type") == CLASSIFIES


def is_for_embedding(adapter: StoredAdapter | None) -> bool:
    return adapter is not None and adapter.settings.values.get("task_type") == EMBEDS
