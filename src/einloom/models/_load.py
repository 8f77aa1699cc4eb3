"""`el.models.load`: from a source to the model of its family."""

from __future__ import annotations

import os
from collections.abc import Callable

from einloom._checkpoints import layout
from einloom._checkpoints.adapter import open_adapter
from einloom._checkpoints.checkpoint import open_checkpoint
from einloom._checkpoints.config import Settings
from einloom._errors import ArgumentError, DeviceError, ShardingError
from einloom.models._decoder import Decoder
from einloom.models._language_model import LanguageModel
from einloom.models._llama import read_llama

# By the config's model_type.
_FAMILIES: dict[str, Callable[[Settings], Decoder]] = {"llama": read_llama}


def load(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    precision: str = "float32",
    device: str = "cpu",
    shards: int = 1,
    adapter: str | os.PathLike[str] | None = None,
) -> LanguageModel:
    """Open a Hugging Face checkpoint, given as a folder or a hub id. A cached model loads without the network.

    `adapter` is the folder of a LoRA adapter in PEFT's format.

    No code from the checkpoint is run and no pickle is opened.
    """
    for name, value, supported, error in (
        ("quantize", quantize, None, ArgumentError),
        ("precision", precision, "float32", ArgumentError),
        ("device", device, "cpu", DeviceError),
        ("shards", shards, 1, ShardingError),
    ):
        if value != supported:
            raise error(f"{name}={value!r} is not supported by this version of einloom; leave {name} out")
    stored_adapter = None if adapter is None else open_adapter(adapter)
    checkpoint = open_checkpoint(source, check_config=_read_decoder)
    model = LanguageModel(checkpoint, _read_decoder(checkpoint.settings(layout.CONFIG)))
    return model if stored_adapter is None else model._with_stored_adapter(stored_adapter)


def _read_decoder(config: Settings) -> Decoder:
    family = config.text("model_type")
    config.allow_only("model_type", *_FAMILIES)
    architectures = config.values.get("architectures") or ["ForCausalLM"]
    if not (isinstance(architectures, list) and any(str(name).endswith("ForCausalLM") for name in architectures)):
        config.unsupported("architectures", "use a checkpoint that predicts text (...ForCausalLM)")
    config.allow_only("quantization_config")
    config.allow_only("per_layer_config", {})
    config.allow_only("is_causal", True)
    return _FAMILIES[family](config)
