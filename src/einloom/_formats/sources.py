"""From what a user names, a folder, a hub id or a GGUF file, to a checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from einloom._errors import CheckpointError
from einloom._formats import file_names, hub
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.documents import document_names
from einloom._formats.files import as_path, parse_object, read_document
from einloom._formats.gguf.checkpoint import open_gguf

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def open_checkpoint(
    source: str | os.PathLike[str], needed_documents: Callable[[Settings], Collection[str]]
) -> Checkpoint:
    """`needed_documents` sees a repository's config before the rest is downloaded, and may refuse it by raising."""
    local = _local_path(source)
    if local and local.is_file():
        return open_gguf(local)
    folder = local or hub.fetch(str(source), lambda path: needed_documents(_config(path, source)))
    try:
        names = {entry.name for entry in folder.iterdir() if entry.is_file()}
    except OSError as error:
        raise CheckpointError(f"cannot read {folder}: {error.strerror}") from error
    file_names.require_checkpoint(source, names)
    documents = {name: read_document(folder / name) for name in document_names(folder)}
    return Checkpoint(str(source) if local is None else os.path.abspath(local), folder, documents)


def open_config(source: str | os.PathLike[str]) -> tuple[Settings, Checkpoint | None]:
    """The config, which is all that is downloaded. A GGUF file comes along, since its tensors differ in type."""
    local = _local_path(source)
    if local and local.is_file():
        checkpoint = open_gguf(local)
        return checkpoint.settings(file_names.CONFIG), checkpoint
    return _config(hub.fetch_config(str(source)) if local is None else local / file_names.CONFIG, source), None


def _local_path(source: str | os.PathLike[str]) -> Path | None:
    """A folder or a GGUF file; None for a hub id."""
    path = as_path(source, "the model's source")
    if source == "":
        raise CheckpointError("the model's source is empty; give a folder or a Hugging Face id (owner/name)")
    if os.path.isdir(path) or (os.path.isfile(path) and _is_gguf(path)):
        return path
    if os.path.exists(path):
        raise CheckpointError(f"{source} is a file; give the folder that holds {file_names.CONFIG} and the weights")
    if path.suffix.lower() == ".gguf":
        raise CheckpointError(f"there is no file {source}; to get a GGUF file from the hub, run `hf download ID FILE`")
    if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
        raise CheckpointError(f"there is no folder {source}; give a folder or a Hugging Face id (owner/name)")
    return None


def _is_gguf(path: Path) -> bool:
    """Caches, such as Ollama's, keep the files under names without a suffix."""
    if path.suffix.lower() == ".gguf":
        return True
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def _config(path: Path, source: object) -> Settings:
    return Settings(parse_object(read_document(path), path), f"{source}/{file_names.CONFIG}")
