"""A Hugging Face checkpoint: finding it, opening its files, and writing one."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from einloom._checkpoints import hub, layout
from einloom._checkpoints.config import Settings
from einloom._checkpoints.files import as_path, parse_object, read_document, replacing
from einloom._checkpoints.tensor_file import Deferred, StoredTensor, fingerprint, read_tensor_file, write_tensor_file
from einloom._errors import CheckpointError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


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
        if (self.folder / layout.WEIGHTS).is_file():
            return read_tensor_file(self.folder / layout.WEIGHTS).tensors
        index = self.folder / layout.WEIGHTS_INDEX
        files: dict[str, dict[str, StoredTensor]] = {}
        weights = {}
        for name, file in layout.read_index(index).items():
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
        return fingerprint(self.settings(layout.CONFIG).values, self.map_weights())

    def save(self, folder: Path, weights: Mapping[str, Deferred], **config_changes: object) -> None:
        """Write these documents with other weights. Each file is replaced in one step, the config last."""
        config = {**self.settings(layout.CONFIG).values, **config_changes}
        # Transformers loads in the dtype that the config names, under either key. Only float32 holds any mixture.
        dtypes = {weight.dtype.name for weight in weights.values()}
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config} or {"dtype": dtype}
        documents = {name: content for name, content in self.documents.items() if name != layout.CONFIG}
        documents[layout.CONFIG] = (json.dumps(config, indent=2) + "\n").encode()

        write_tensor_file(folder / layout.WEIGHTS, weights, {"format": "pt"})
        for name, content in documents.items():
            with replacing(folder / name) as scratch:
                scratch.write_bytes(content)


def _local_folder(source: str | os.PathLike[str]) -> Path | None:
    """None for a hub id."""
    folder = as_path(source, "the model's source")
    if source == "":
        raise CheckpointError("the model's source is empty; give a folder or a Hugging Face id (owner/name)")
    if os.path.isdir(folder):
        return folder
    if folder.suffix.lower() == ".gguf":
        raise layout.gguf_error(source)
    if os.path.exists(folder):
        raise CheckpointError(f"{source} is a file; give the folder that holds {layout.CONFIG} and the weights")
    if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
        raise CheckpointError(f"there is no folder {source}; give a folder or a Hugging Face id (owner/name)")
    return None


def _config(path: Path, source: object) -> Settings:
    return Settings(parse_object(read_document(path), path), f"{source}/{layout.CONFIG}")


def open_config(source: str | os.PathLike[str]) -> Settings:
    """The config alone, which is all that is downloaded."""
    folder = _local_folder(source)
    return _config(hub.fetch_config(str(source)) if folder is None else folder / layout.CONFIG, source)


def open_checkpoint(source: str | os.PathLike[str], check_config: Callable[[Settings], object]) -> Checkpoint:
    """Open a folder or a hub id. Before a download, `check_config` can refuse the model by raising."""
    local = _local_folder(source)
    name_or_path = str(source) if local is None else os.path.abspath(local)
    folder = local or hub.fetch(str(source), lambda path: check_config(_config(path, source)))
    try:
        names = {entry.name for entry in folder.iterdir() if entry.is_file()}
    except OSError as error:
        raise CheckpointError(f"cannot read {folder}: {error.strerror}") from error
    layout.require_checkpoint(source, names)
    documents = {name: read_document(folder / name) for name in layout.DOCUMENTS if name in names}
    return Checkpoint(name_or_path, folder, documents)
