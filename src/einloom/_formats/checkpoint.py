"""A Hugging Face checkpoint: opening its files and writing one."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.config import Settings
from einloom._formats.deferred import Deferred
from einloom._formats.files import parse_object, replacing
from einloom._formats.safetensors import StoredTensor, fingerprint, read_tensor_file, write_tensor_file


@dataclass(frozen=True)
class Checkpoint:
    """All of a checkpoint but its weights, held in memory so that saving does not depend on the folder."""

    source: str  # the hub id or the absolute path
    folder: Path
    documents: Mapping[str, bytes]

    def settings(self, name: str) -> Settings:
        """One of the JSON files; empty if the checkpoint lacks it."""
        path = self.folder / name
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
        """Write these documents with other weights. Each file is replaced in one step, the config last."""
        config = {**self.settings(file_names.CONFIG).values, **config_changes}
        # Transformers loads in the dtype that the config names, under either key. Only float32 holds any mixture.
        dtypes = {weight.dtype.name for weight in weights.values()}
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config} or {"dtype": dtype}
        documents = {name: content for name, content in self.documents.items() if name != file_names.CONFIG}
        documents[file_names.CONFIG] = (json.dumps(config, indent=2) + "\n").encode()

        write_tensor_file(folder / file_names.WEIGHTS, weights, {"format": "pt"})
        for name, content in documents.items():
            with replacing(folder / name) as scratch:
                scratch.write_bytes(content)
