"""A GGUF file, presented as the Hugging Face checkpoint that it was made from."""

from __future__ import annotations

import json
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.gguf.architectures.registry import read_file_config
from einloom._formats.gguf.file import STRING, TypedValue, read_typed_metadata
from einloom._formats.gguf.parts import read_all_parts
from einloom._formats.gguf.presenting import PresentedTensor, present_tensors
from einloom._formats.gguf.rope import ROPE_TENSORS
from einloom._formats.gguf.tokenizer import tokenizer_documents
from einloom._formats.safetensors import StoredTensor, fingerprint

_TEMPLATE = "tokenizer.chat_template"


@dataclass(frozen=True)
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


def open_gguf(path: Path) -> GgufCheckpoint:
    file = read_all_parts(path)
    metadata = Settings(file.metadata, file.path)
    metadata.allow_only("general.type", "model")
    architecture, config = read_file_config(metadata, file.tensors)
    weights = {name: tensor for name, tensor in file.tensors.items() if name not in ROPE_TENSORS}
    tensors = present_tensors(architecture, weights)
    documents = {file_names.CONFIG: config, **tokenizer_documents(metadata)}
    encoded = {name: json.dumps(document).encode() for name, document in documents.items()}
    return GgufCheckpoint(str(file.path.absolute()), file.path, encoded, tensors, file.mapping)
