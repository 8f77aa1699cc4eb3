"""The steps that a checkpoint's modules.json lists for sentence-transformers."""

from __future__ import annotations

from typing import NamedTuple

from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.documents import Documents
from einloom._formats.files import parse_json

EMBEDDER, RERANKER = "SentenceTransformer", "CrossEncoder"


class ListedModule(NamedTuple):
    kind: str
    entry: Settings  # in modules.json


def pipeline_type(checkpoint: Checkpoint) -> str | None:
    """The library's class that wrote the modules, such as EMBEDDER. None if there are none."""
    if file_names.MODULES not in checkpoint.documents:
        return None
    return checkpoint.settings(file_names.SENTENCE_MODEL).text("model_type", EMBEDDER)


def without_pipeline(documents: Documents) -> dict[str, bytes]:
    """Those that are not sentence-transformers' own."""

    def is_of_pipeline(name: str) -> bool:
        return name in file_names.SENTENCE_DOCUMENTS or bool(file_names.MODULE_FOLDER.fullmatch(name.partition("/")[0]))

    return {name: content for name, content in documents.items() if not is_of_pipeline(name)}


def read_modules(checkpoint: Checkpoint) -> list[ListedModule]:
    path = checkpoint.path_of(file_names.MODULES)
    listed = parse_json(checkpoint.documents[file_names.MODULES], path)
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise CheckpointError(f"{path} must hold a list of modules")
    if len(listed) > file_names.MOST_MODULES:
        raise CheckpointError(f"{path} lists {len(listed):,} modules, over the limit of {file_names.MOST_MODULES}")
    entries = [Settings(module, path) for module in listed]
    if entries:
        entries[0].allow_only("path", "")
    return [ListedModule(_kind(entry.text("type")), entry) for entry in entries]


def unsupported_modules(checkpoint: Checkpoint, modules: list[ListedModule], implemented: str) -> CheckpointError:
    path, kinds = checkpoint.path_of(file_names.MODULES), ", ".join(module.kind for module in modules)
    return CheckpointError(f"{path}: the modules {kinds} are not supported; einloom implements {implemented}")


def module_file(checkpoint: Checkpoint, module: ListedModule, name: str) -> str:
    """The document of that name in the module's folder."""
    folder = module.entry.text("path")
    if not file_names.MODULE_FOLDER.fullmatch(folder):
        module.entry.unsupported("path", f"einloom reads a folder such as 2_{module.kind}")
    return require_document(checkpoint, f"{folder}/{name}")


def require_document(checkpoint: Checkpoint, name: str) -> str:
    if name in checkpoint.documents:
        return name
    pickled = "; a pickle in its place is never opened" if name.endswith(file_names.WEIGHTS) else ""
    path = checkpoint.path_of(file_names.MODULES)
    raise CheckpointError(f"{path} calls for {name}, which is missing{pickled}; fetch or save the checkpoint again")


def _kind(class_path: str) -> str:
    """The library has moved its classes about. One from elsewhere is the checkpoint's own code, whatever its name."""
    return class_path.rpartition(".")[2] if class_path.startswith("sentence_transformers.") else class_path
