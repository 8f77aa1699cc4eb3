"""From what a user names, a folder, a hub id or a GGUF file, to a checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from einloom._errors import ArgumentError, CheckpointError, DTypeError
from einloom._formats import file_names, hub
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.documents import document_names
from einloom._formats.files import as_path, parse_object, read_document
from einloom._formats.gguf.checkpoint import open_gguf
from einloom._formats.gguf_names import is_gguf_name
from einloom._formats.hub_repository import Repository

_NAME = r"\w[\w.-]*"
_HUB_ID = re.compile(f"({_NAME}/)?{_NAME}", re.ASCII)
_GGUF_ID = re.compile(f"({_NAME}/{_NAME}):(.*)", re.ASCII)
_HUB_ADDRESS = re.compile(rf"(?:https?://)?(?:hf|huggingface)\.co/({_NAME}/{_NAME})", re.ASCII)
_OLLAMA_NAME = re.compile(rf"\w{_NAME}:{_NAME}", re.ASCII)  # one letter would be a drive
_SOURCES = "a folder, a GGUF file or a Hugging Face id (owner/name)"
# What Git forbids in the name of a branch or a tag. The name also becomes a path in the cache.
_NO_REVISION = re.compile(r"[\s~^:?*\[\\]|\.\.|//|^[./]|/\.|/$")


def open_checkpoint(
    source: str | os.PathLike[str], needed_documents: Callable[[Settings], Collection[str]], revision: str | None = None
) -> Checkpoint:
    """`needed_documents` sees a repository's config before the rest is downloaded, and may refuse it by raising."""

    def fetch(repository: Repository) -> Path:
        return hub.fetch(repository, lambda config: needed_documents(_config(config, source)))

    path, name = _locate(source, revision, fetch)
    if path.is_file():
        return replace(open_gguf(path), source=name, revision=revision)
    try:
        names = {entry.name for entry in path.iterdir() if entry.is_file()}
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    file_names.require_checkpoint(source, names)
    documents = {file: read_document(path / file) for file in document_names(path)}
    return Checkpoint(name, path, documents, revision=revision)


def open_config(source: str | os.PathLike[str], revision: str | None = None) -> tuple[Settings, Checkpoint | None]:
    """The config, which is all that is downloaded. A GGUF file comes along, since its tensors differ in type."""
    path, _ = _locate(source, revision, hub.fetch_config)
    if path.is_file():
        checkpoint = open_gguf(path)
        return checkpoint.settings(file_names.CONFIG), checkpoint
    return _config(path / file_names.CONFIG, source), None


def _locate(
    source: str | os.PathLike[str], revision: str | None, fetch: Callable[[Repository], Path]
) -> tuple[Path, str]:
    """A folder or a GGUF file, and a name that opens it from anywhere. `fetch` is for an id that names no file."""
    _check_revision(revision)
    if local := _local_path(source):
        if revision is not None:
            raise ArgumentError(f"a revision applies only to a hub id, but {source} is a local path; leave it out")
        return local, os.path.abspath(local)
    repo_id, _, selector = str(source).partition(":")
    repository = Repository(repo_id, revision)
    return hub.fetch_gguf(repository, selector) if selector else fetch(repository), str(source)


def _check_revision(revision: object) -> None:
    if revision is None:
        return
    if not isinstance(revision, str):
        raise DTypeError(f"revision must be a string, not {type(revision).__name__}")
    if not revision or not revision.isprintable() or _NO_REVISION.search(revision):
        raise ArgumentError(f"revision must name a branch, a tag or a commit, not {revision!r}")


def _local_path(source: str | os.PathLike[str]) -> Path | None:
    """A folder or a GGUF file; None for a hub id."""
    path = as_path(source, "the model's source")
    if source == "":
        raise CheckpointError(f"the model's source is empty; give {_SOURCES}")
    if os.path.isdir(path) or (os.path.isfile(path) and _is_gguf(path)):
        return path
    if os.path.exists(path):
        raise CheckpointError(
            f"{source} is a file; give the folder that holds {file_names.CONFIG} and the weights, or a GGUF file"
        )
    if isinstance(source, str) and (tagged := _GGUF_ID.fullmatch(source)):
        if not tagged[2]:
            raise CheckpointError(f"{source} has nothing after its colon; add a tag, as in {source}Q4_K_M")
        return None
    if address := _HUB_ADDRESS.match(str(source)):
        raise CheckpointError(f"{source} is an address; give only the id, {address[1]}, with :TAG for a GGUF file")
    if _OLLAMA_NAME.fullmatch(str(source)):
        raise CheckpointError(
            f"{source} looks like a name of Ollama's; give the path after FROM in `ollama show --modelfile {source}`, "
            "or a GGUF file on Hugging Face as owner/name:Q4_K_M"
        )
    if is_gguf_name(path.name):
        raise CheckpointError(
            f"there is no file {source}; one on the hub is given as owner/name:FILE or owner/name:TAG"
        )
    if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
        raise CheckpointError(f"there is no folder {source}; give {_SOURCES}")
    return None


def _is_gguf(path: Path) -> bool:
    """Caches, such as Ollama's, keep the files under names without a suffix."""
    if is_gguf_name(path.name):
        return True
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def _config(path: Path, source: object) -> Settings:
    return Settings(parse_object(read_document(path), path), f"{source}/{file_names.CONFIG}")
