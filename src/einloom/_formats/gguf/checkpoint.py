"""A GGUF file of the Llama or Qwen families, presented as the Hugging Face checkpoint that it was made from."""

from __future__ import annotations

import json
import mmap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.gguf.file import STRING, GgufTensor, TypedValue, read_typed_metadata
from einloom._formats.gguf.parts import read_all_parts
from einloom._formats.gguf.tensor_names import ROPE_DIVISORS, usual_name
from einloom._formats.gguf.tokenizer import tokenizer_documents
from einloom._formats.safetensors import StoredTensor

_TEMPLATE = "tokenizer.chat_template"
_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_UNDERSTOOD = {
    "attention.causal", "attention.head_count", "attention.head_count_kv", "attention.key_length",
    "attention.layer_norm_rms_epsilon", "attention.value_length", "block_count", "context_length", "embedding_length",
    "feed_forward_length", "rope.dimension_count", "rope.freq_base", "rope.scale_linear", "rope.scaling.attn_factor",
    "rope.scaling.factor", "rope.scaling.finetuned", "rope.scaling.original_context_length", "rope.scaling.type",
    "vocab_size",
}  # fmt: skip


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    """Its `folder` is the file, or its first part, and its documents are written from the file's metadata."""

    tensors: Mapping[str, StoredTensor]
    mapping: mmap.mmap

    def read_metadata(self) -> dict[str, TypedValue]:
        """As it was opened, but for a given template. It is parsed again, since a vocabulary takes tens of MB."""
        metadata = read_typed_metadata(self.folder, self.mapping)
        if not self.has_given_template:
            return metadata
        given = TypedValue(self.documents[file_names.CHAT_TEMPLATE], STRING, None)
        return {key: value for key, value in metadata.items() if not key.startswith(_TEMPLATE)} | {_TEMPLATE: given}

    def map_weights(self) -> dict[str, StoredTensor]:
        return dict(self.tensors)


def open_gguf(path: Path) -> GgufCheckpoint:
    file = read_all_parts(path)
    path = file.path
    metadata, stored = Settings(file.metadata, path), dict(file.tensors)
    metadata.allow_only("general.type", "model")
    family = metadata.text("general.architecture")
    metadata.allow_only("general.architecture", *_CLASSES)
    own = {
        key.removeprefix(f"{family}."): value for key, value in file.metadata.items() if key.startswith(f"{family}.")
    }
    config = _config(family, Settings(own, path, f"{family}."), stored, path)

    if family == "llama":
        for name, tensor in stored.items():
            key = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}.get(name.split(".")[-2:][0])
            if key and tensor.shape[0] % (2 * config[key]) == 0:  # any other shape is refused later, by name
                stored[name] = replace(tensor, interleaved_heads=config[key])
    tensors = {usual_name(tensor): tensor for name, tensor in stored.items() if name != ROPE_DIVISORS}
    documents = {file_names.CONFIG: config, **tokenizer_documents(metadata)}
    encoded = {name: json.dumps(document).encode() for name, document in documents.items()}
    return GgufCheckpoint(str(path.absolute()), path, encoded, tensors, file.mapping)


def _config(family: str, own: Settings, tensors: Mapping[str, GgufTensor], path: Path) -> dict[str, Any]:
    for key, value in own.values.items():
        if value and key not in _UNDERSTOOD:
            own.unsupported(key, "use a file without it")
    if "token_embd.weight" not in tensors:
        raise CheckpointError(f"{path} lacks the tensor 'token_embd.weight'; use a file with the model's weights")
    embed, heads = own.size("embedding_length"), own.size("attention.head_count")
    dim = own.size("attention.key_length", embed // heads)
    own.allow_only("attention.value_length", dim)
    own.allow_only("rope.dimension_count", dim)
    own.allow_only("attention.causal", True)
    return {
        "architectures": [_CLASSES[family]],
        "model_type": family,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": embed,
        "intermediate_size": own.size("feed_forward_length"),
        "num_hidden_layers": own.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "head_dim": dim,
        "max_position_embeddings": own.size("context_length"),
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(own, tensors.get(ROPE_DIVISORS), dim),
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
    }


def _rope(own: Settings, divisors: GgufTensor | None, dim: int) -> dict[str, Any]:
    own.allow_only("rope.scaling.type", "none", "linear")
    own.allow_only("rope.scaling.attn_factor", 1)
    theta = {"rope_theta": own.number("rope.freq_base", 10_000.0)}
    factor = own.real("rope.scaling.factor", own.real("rope.scale_linear", 0)) or 1.0
    if own.values.get("rope.scaling.type") == "none":
        factor = 1.0
    if divisors is None:
        return theta | ({"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor})
    if divisors.shape != (dim // 2,):
        raise CheckpointError(f"{divisors.path}: {divisors.name!r} has shape {list(divisors.shape)}, not [{dim // 2}]")
    # This is how Llama 3's scaling is stored. Transformers takes a divisor for each frequency only as "longrope".
    each = (divisors.array().astype(float) * factor).tolist()
    return theta | {
        "rope_type": "longrope",
        "short_factor": each,
        "long_factor": each,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": own.size("context_length"),
    }
