"""The files that lie beside weights: reading them, and writing them in place of another model's."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.files import read_document, replacing

Documents = Mapping[str, bytes]

# Other libraries read these as well as the document that they go with, or in its place.
_COMPANIONS = {
    file_names.TOKENIZER: file_names.VOCABULARIES,
    file_names.PREPROCESSOR: ("processor_config.json", "chat_template.json"),
}
_SIGNS_OF_A_MODEL = (file_names.CONFIG, file_names.ADAPTER_CONFIG, file_names.TOKENIZER, file_names.TOKENIZER_CONFIG)


def document_names(folder: Path) -> list[str]:
    """Those that the folder has, with all of its named chat templates and what its modules need."""
    templates = sorted(path.name for path in (folder / file_names.TEMPLATE_FOLDER).glob("*.jinja"))
    named = (f"{file_names.TEMPLATE_FOLDER}/{name}" for name in templates)
    names = dict.fromkeys([*file_names.DOCUMENTS, file_names.ADAPTER_LABELS, *named, *file_names.called_for(folder)])
    return [name for name in names if os.path.isfile(folder / name)]


def as_document(values: Mapping[str, object]) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()


def replace_documents(folder: Path, documents: Documents, is_source: bool) -> None:
    """Leave these documents in force and no others. `is_source` says that they were read from this folder."""
    stale = [name for name in document_names(folder) if name not in documents]
    _remove_files(folder, [*stale, *_stale_companions(folder, documents, is_source)])
    write_documents(folder, documents)


def write_documents(folder: Path, documents: Documents) -> None:
    for name, content in documents.items():
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)


def _remove_files(folder: Path, names: Iterable[str]) -> None:
    """Those that exist, and the subfolders that this empties. A link is removed, and never what it leads to."""
    for name in names:
        path = folder / name
        if not os.path.isfile(path):
            continue
        is_nested = path.parent != folder
        try:
            (path.parent if is_nested and path.parent.is_symlink() else path).unlink()
        except OSError as error:
            raise CheckpointError(
                f"cannot remove {path}, which is left from another model: {error.strerror}; use another folder"
            ) from error
        if is_nested:
            with suppress(OSError):
                path.parent.rmdir()


def remove_index(folder: Path) -> None:
    """And the files of weights that it names, now that a single file holds them all."""
    try:
        parts = set(file_names.read_index(folder / file_names.WEIGHTS_INDEX).values())
    except CheckpointError:
        parts = set()
    _remove_files(folder, [file_names.WEIGHTS_INDEX])
    root = folder.resolve()
    kept = {root / file_names.WEIGHTS, root / file_names.ADAPTER_WEIGHTS}
    for part in parts:
        path = (root / part).parent.resolve() / Path(part).name
        if path.is_relative_to(root) and path not in kept:
            with suppress(OSError):  # Windows keeps a file that is mapped, but without its index nothing reads it
                path.unlink()


def _stale_companions(folder: Path, documents: Documents, is_source: bool) -> list[str]:
    # Where there is no model, a file such as vocab.txt is the user's own.
    if not any(os.path.isfile(folder / name) for name in _SIGNS_OF_A_MODEL):
        return []
    stale: list[str] = []
    for name, companions in _COMPANIONS.items():
        is_unchanged = _content(folder / name) == documents.get(name)
        if not (is_unchanged and (is_source or name in documents)):
            stale += companions
    return stale


def _content(path: Path) -> bytes | None:
    try:
        return read_document(path)
    except CheckpointError:
        return None
