"""A GGUF file, presented as the Hugging Face checkpoint that it was made from."""

from __future__ import annotations

import json
import mmap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.deferred import Deferred
from einloom._formats.documents import as_document
from einloom._formats.gguf.architectures.experts import GATE_APART, GATE_HALF, UP_HALF
from einloom._formats.gguf.architectures.registry import read_file_config
from einloom._formats.gguf.file import STRING, TypedValue, read_typed_metadata
from einloom._formats.gguf.parts import read_all_parts
from einloom._formats.gguf.presenting import PresentedTensor, needs_gate_apart, present_tensors
from einloom._formats.gguf.rope import ROPE_TENSORS
from einloom._formats.gguf.tokenizer_cache import encoded_tokenizer_documents
from einloom._formats.safetensors import StoredTensor, fingerprint
from einloom._records import record
from einloom._storage.dtypes import FLOAT32

_TEMPLATE = "tokenizer.chat_template"


@record
class GgufCheckpoint(Checkpoint):
    """Its `folder` is the file, or its first part, and its documents are written from the file's metadata."""

    tensors: Mapping[str, PresentedTensor]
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

    def fingerprint(self) -> str:
        """A presented tensor's own place in the file is only that of its first part."""
        others = {part.name: part for tensor in self.tensors.values() for part in tensor.parts[1:]}
        return fingerprint(self.settings(file_names.CONFIG).values, self.map_weights() | others)

    def save(self, folder: Path, weights: Mapping[str, Deferred], **config_changes: object) -> None:
        config = {key: value for key, value in self.settings(file_names.CONFIG).values.items() if key != GATE_APART}
        plain = replace(self, documents={**self.documents, file_names.CONFIG: as_document(config)})
        Checkpoint.save(plain, folder, _with_whole_stacks(weights), **config_changes)


def _with_whole_stacks(weights: Mapping[str, Deferred]) -> dict[str, Deferred]:
    def joined(gate: Deferred, up: Deferred) -> Deferred:
        experts, rows, depth = gate.shape
        dtype = gate.dtype if gate.dtype == up.dtype else FLOAT32
        halves = gate.astype(dtype), up.astype(dtype)
        return Deferred((experts, 2 * rows, depth), dtype, lambda: np.concatenate([x.read() for x in halves], 1))

    whole = dict(weights)
    for stack in (name.removesuffix(GATE_HALF) for name in weights if name.endswith(GATE_HALF)):
        whole[stack] = joined(whole.pop(stack + GATE_HALF), whole.pop(stack + UP_HALF))
    return whole


def open_gguf(path: Path) -> GgufCheckpoint:
    file = read_all_parts(path)
    metadata = Settings(file.metadata, file.path)
    metadata.allow_only("general.type", "model")
    architecture, config = read_file_config(metadata, file.tensors)
    weights = {name: tensor for name, tensor in file.tensors.items() if name not in ROPE_TENSORS}
    if has_gate_apart := needs_gate_apart(architecture, weights):
        config[GATE_APART] = True
    tensors = present_tensors(architecture, weights, has_gate_apart)
    documents = {file_names.CONFIG: json.dumps(config).encode(), **encoded_tokenizer_documents(file)}
    return GgufCheckpoint(str(file.path.absolute()), file.path, documents, tensors, file.mapping)
