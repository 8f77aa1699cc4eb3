"""`el.models.load`: from a source to the model of its family."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable

from einloom._checkpoints import layout
from einloom._checkpoints.adapter import StoredAdapter, open_adapter
from einloom._checkpoints.checkpoint import Checkpoint, open_checkpoint
from einloom._checkpoints.config import Settings
from einloom._checkpoints.tensor_file import fingerprint
from einloom._errors import ArgumentError, DeviceError
from einloom._ir.sharding import shard_count
from einloom._partition.collectives import Threads
from einloom._runtime.transports import transport_for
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

    `adapter` is the folder of a LoRA adapter in PEFT's format. `shards` splits the model over threads or, under
    `mpiexec`, over the ranks.

    No code from the checkpoint is run and no pickle is opened.
    """
    for name, value, supported, error in (
        ("quantize", quantize, None, ArgumentError),
        ("precision", precision, "float32", ArgumentError),
        ("device", device, "cpu", DeviceError),
    ):
        if value != supported:
            raise error(f"{name}={value!r} is not supported by this version of einloom; leave {name} out")
    transport = Threads(1) if shard_count(shards) == 1 else transport_for(int(shards))
    stored_adapter = None if adapter is None else open_adapter(adapter)
    checkpoint = open_checkpoint(source, check_config=read_decoder)
    if transport.is_distributed:
        transport.agree(f"loads the checkpoint {_identity(checkpoint, stored_adapter)}")
    model = LanguageModel(checkpoint, read_decoder(checkpoint.settings(layout.CONFIG)), transport)
    return model if stored_adapter is None else model._with_stored_adapter(stored_adapter)


def _identity(checkpoint: Checkpoint, adapter: StoredAdapter | None) -> str:
    """Of every byte that matters, since fine-tuned copies of one model differ in nothing but their weights."""
    digest = hashlib.sha256(b"".join(checkpoint.documents.values()) + checkpoint.fingerprint().encode())
    if adapter is not None:
        digest.update(fingerprint(adapter.config.settings.values, adapter.tensors).encode())
    return digest.hexdigest()[:12]


def read_decoder(config: Settings) -> Decoder:
    family = config.text("model_type")
    config.allow_only("model_type", *_FAMILIES)
    architectures = config.values.get("architectures") or ["ForCausalLM"]
    if not (isinstance(architectures, list) and any(str(name).endswith("ForCausalLM") for name in architectures)):
        config.unsupported("architectures", "use a checkpoint that predicts text (...ForCausalLM)")
    config.allow_only("quantization_config")
    config.allow_only("per_layer_config", {})
    config.allow_only("is_causal", True)
    return _FAMILIES[family](config)
