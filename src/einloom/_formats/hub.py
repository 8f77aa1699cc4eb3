"""From a Hugging Face id to a folder or a GGUF file in the shared hub cache."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from einloom._errors import warn
from einloom._formats import file_names
from einloom._formats.gguf_names import candidates
from einloom._formats.hub_gguf import cached_gguf, download_gguf, list_or_offer_cached, only_cached_gguf
from einloom._formats.hub_repository import DownloadError, Repository

NeededDocuments = Callable[[Path], Collection[str]]


def fetch(repository: Repository, needed_documents: NeededDocuments) -> Path:
    """The folder of a repository or, if it has no other weights, its one GGUF file. Downloaded unless it is cached.

    `needed_documents` sees the path of config.json first, and raises if the rest is not worth downloading.
    """
    if (cached := _cached_checkpoint(repository)) is None:
        return _gguf_or(repository, lambda listing: _download(repository, listing, needed_documents))
    # Another library may have cached the weights without, say, the tokenizer or the way of pooling.
    needed = [*needed_documents(cached / file_names.CONFIG), *file_names.called_for(cached)]
    if not _unsettled(cached, needed):
        return cached
    try:
        return _download(repository, repository.list_files(), needed_documents)
    except DownloadError:
        if unknown := ", ".join(_unsettled(cached, needed)):
            warn(f"the hub cannot be asked whether {repository} has {unknown}; loading its cached copy without")
        return cached


def fetch_config(repository: Repository) -> Path:
    """A folder with the config, or the GGUF file that `fetch` would give."""
    if (snapshot := repository.cached_snapshot()) and (snapshot / file_names.CONFIG).is_file():
        return snapshot
    return _gguf_or(repository, lambda _: repository.download(file_names.CONFIG))


def fetch_gguf(repository: Repository, selector: str) -> Path:
    """The file with this tag or name. Of a split file, the first part, with the others beside it."""
    if cached := cached_gguf(repository, selector):
        return cached
    return download_gguf(repository, list_or_offer_cached(repository, selector), selector)


def _gguf_or(repository: Repository, download_folder: Callable[[Collection[str]], Path]) -> Path:
    if cached := cached_gguf(repository, None):
        return cached
    try:
        listing = list_or_offer_cached(repository)
    except DownloadError:
        if (cached := only_cached_gguf(repository)) is None:
            raise
        warn(f"the hub cannot be asked which files {repository} has; loading the cached {cached.name}")
        return cached
    if candidates(listing) and not file_names.has_weights(listing):
        return download_gguf(repository, listing, None)
    return download_folder(listing)


def _unsettled(snapshot: Path, names: Collection[str]) -> list[str]:
    return [name for name in names if not (snapshot / name).is_file() and not _absence_marker(snapshot, name).exists()]


def _cached_checkpoint(repository: Repository) -> Path | None:
    """The cached revision, if it has the config and all the weights."""
    if (snapshot := repository.cached_snapshot()) is None:
        return None
    needed = {file_names.WEIGHTS}
    if not (snapshot / file_names.WEIGHTS).is_file() and (snapshot / file_names.WEIGHTS_INDEX).is_file():
        needed = set(file_names.read_index(snapshot / file_names.WEIGHTS_INDEX).values())
    return snapshot if all((snapshot / name).is_file() for name in (file_names.CONFIG, *needed)) else None


def _absence_marker(snapshot: Path, name: str) -> Path:
    """The cache's record that a revision has no such file."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / name


def _download(repository: Repository, listing: Collection[str], check_config: Callable[[Path], object]) -> Path:
    file_names.require_checkpoint(repository, listing)
    snapshot = repository.download(file_names.CONFIG)
    check_config(snapshot / file_names.CONFIG)

    _download_present(repository, listing, file_names.DOCUMENTS, snapshot)
    _download_present(repository, listing, file_names.called_for(snapshot), snapshot)

    # The weights come last, so that an interrupted download never looks complete.
    if file_names.WEIGHTS in listing:
        return repository.download(file_names.WEIGHTS, snapshot)
    repository.download(file_names.WEIGHTS_INDEX, snapshot)
    for name in sorted(set(file_names.read_index(snapshot / file_names.WEIGHTS_INDEX).values())):
        repository.download(name, snapshot)
    return snapshot


def _download_present(repository: Repository, listing: Collection[str], names: Collection[str], snapshot: Path) -> None:
    """And note that the others are absent, so that they are not asked for again."""
    for name in names:
        if name in listing:
            repository.download(name, snapshot)
            continue
        with suppress(OSError):
            marker = _absence_marker(snapshot, name)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
