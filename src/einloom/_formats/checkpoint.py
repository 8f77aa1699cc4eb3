"""A Hugging Face checkpoint: opening its files and writing one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import Self

from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.config import Settings
from einloom._formats.deferred import Deferred
from einloom._formats.documents import Documents, as_document, remove_index, replace_documents
from einloom._formats.files import is_same_folder, parse_object
from einloom._formats.overlay import DocumentSet, overlay, with_only_template
from einloom._formats.peft import StoredAdapter, set_adapter_aside
from einloom._formats.safetensors import StoredTensor, fingerprint, read_tensor_file, write_tensor_file
from einloom._records import record
from einloom._storage.dtypes import BYTE


@record
class Checkpoint:
    """All of a checkpoint but its weights, held in memory so that saving does not depend on the folder."""

    source: str  # the hub id or the absolute path
    folder: Path
    documents: Mapping[str, bytes]
    adapter: StoredAdapter | None = field(default=None, kw_only=True)
    revision: str | None = field(default=None, kw_only=True)  # of a hub id, if one was asked for
    has_given_template: bool = field(default=False, kw_only=True)  # its chat template is the user's, from no file

    def with_adapter(self, adapter: StoredAdapter) -> Self:
        """The adapter's documents come into force. The config and the weights stay the base model's."""
        documents = overlay(DocumentSet(self.folder, self.documents), DocumentSet(adapter.folder, adapter.documents))
        return replace(self, documents=documents, adapter=adapter)

    def with_config(self, changes: Mapping[str, object]) -> Self:
        config = as_document({**self.settings(file_names.CONFIG).values, **changes})
        return replace(self, documents={**self.documents, file_names.CONFIG: config})

    def with_given_template(self, template: bytes) -> Self:
        documents = with_only_template(DocumentSet(self.folder, self.documents), template)
        return replace(self, documents=documents, has_given_template=True)

    def documents_for_adapter(self, own: Documents) -> Documents:
        """An adapter's `own`, and a given chat template, which it could not find in the base model's files."""
        if not self.has_given_template:
            return own
        return with_only_template(DocumentSet(self.folder, own), self.documents[file_names.CHAT_TEMPLATE])

    def path_of(self, name: str) -> Path:
        """Where a document came from, for messages."""
        if self.adapter and name in self.adapter.documents:
            return self.adapter.folder / name
        return self.folder / name

    def settings(self, name: str) -> Settings:
        """One of the JSON files; empty if the checkpoint lacks it."""
        path = self.path_of(name)
        return Settings(parse_object(self.documents.get(name, b"{}"), path), path)

    def map_weights(self) -> dict[str, StoredTensor]:
        """Every stored tensor, or with an index exactly those that it names."""
        if (self.folder / file_names.WEIGHTS).is_file():
            return read_tensor_file(self.folder / file_names.WEIGHTS).tensors
        index = self.folder / file_names.WEIGHTS_INDEX
        files: dict[str, dict[str, StoredTensor]] = {}
        weights = {}
        for name, file in file_names.read_index(index).items():
            if file not in files:
                if not os.path.isfile(self.folder / file):
                    raise CheckpointError(f"{index} names {file}, which is missing; fetch the checkpoint again")
                files[file] = read_tensor_file(self.folder / file).tensors
            if name not in files[file]:
                raise CheckpointError(f"{index} places {name!r} in {file}, which lacks it; fetch the checkpoint again")
            weights[name] = files[file][name]
        return weights

    def fingerprint(self) -> str:
        """Tells models apart by their weights' bytes and their config, wherever and however the files are stored."""
        return fingerprint(self.settings(file_names.CONFIG).values, self.map_weights())

    def save(self, folder: Path, weights: Mapping[str, Deferred], **config_changes: object) -> None:
        """Write these documents with other weights, in place of whatever model the folder holds.

        Each file is replaced in one step, the config last, and nothing is removed before the weights are written.
        """
        config = {**self.settings(file_names.CONFIG).values, **config_changes}
        in_floats = [weight for weight in weights.values() if weight.dtype != BYTE]
        if len(in_floats) == len(weights):
            config.pop("quantization_config", None)
        # Transformers loads in the dtype that the config names, under either key. Only float32 holds any mixture.
        dtypes = {weight.dtype.name for weight in in_floats}
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config} or {"dtype": dtype}
        documents = {name: content for name, content in self.documents.items() if name != file_names.CONFIG}
        documents[file_names.CONFIG] = as_document(config)

        write_tensor_file(folder / file_names.WEIGHTS, weights, {"format": "pt"})
        is_source = is_same_folder(folder, self.folder)
        # Transformers applies an adapter that lies beside a model. Only one that always lay beside this one stays.
        if self.adapter or not is_source:
            set_adapter_aside(folder)
        remove_index(folder)
        replace_documents(folder, documents, is_source)
