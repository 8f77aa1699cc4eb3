"""Choosing one of a repository's GGUF files, in the cache or on the hub.

The cache shows neither what else a repository holds, nor which commits a branch had before. So a download leaves the
repository's listing there, and later choices are made from that just as they would be from the hub's.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.config import Settings
from einloom._formats.files import parse_object, read_document, replacing
from einloom._formats.gguf_names import Candidate, candidates, selector_for
from einloom._formats.hub_repository import DownloadError, Repository

_MOST_LISTED = 100


def cached_gguf(repository: Repository, selector: str | None) -> Path | None:
    """The first part of the model that `selector` means, if all of it is cached."""
    for snapshot, listing in _known_commits(repository):
        if selector is None and (listing is None or file_names.has_weights(listing)):
            continue  # the bare id may mean another file, or the safetensors
        if path := _only_choice(snapshot, _files_in(snapshot) if listing is None else listing, selector):
            return path
    return None


def only_cached_gguf(repository: Repository) -> Path | None:
    """A model that another program cached, if there is just one, whatever else the repository may hold."""
    snapshot = repository.cached_snapshot()
    if snapshot is None or _read_listing(repository, snapshot) is not None:
        return None
    return _only_choice(snapshot, _files_in(snapshot), None)


def list_or_offer_cached(repository: Repository, selector: str | None = None) -> set[str]:
    """The repository's files. If the hub does not answer, the error says what would load without it."""
    try:
        return repository.list_files(selector)
    except DownloadError as error:
        cached = [
            model
            for snapshot, _ in _known_commits(repository)
            for model in candidates(_files_in(snapshot))
            if _is_whole(model, snapshot)
        ]
        if models := list(dict.fromkeys(cached)):
            raise DownloadError(f"{error}. For a cached file, {_offer(repository, models, models)}") from error
        raise


def download_gguf(repository: Repository, listing: Collection[str], selector: str | None) -> Path:
    first, *others = files = _choose(repository, listing, selector).files
    if missing := [name for name in files if name not in listing]:
        raise CheckpointError(f"{repository} lacks {missing[0]}, a part of that model; choose another file")
    snapshot = repository.download(first)
    for name in others:
        repository.download(name, snapshot)
    with suppress(CheckpointError), replacing(_listing_path(repository, snapshot)) as scratch:  # it may be read-only
        scratch.write_text(json.dumps({"files": sorted(listing)}))
    return snapshot / first


def _choose(repository: Repository, listing: Collection[str], selector: str | None) -> Candidate:
    matches, models = candidates(listing, selector), candidates(listing)
    if len(matches) == 1:
        return matches[0]
    if matches:
        which = "" if selector is None else f" for {selector!r}"
        raise CheckpointError(f"{repository} has several GGUF files{which}; {_offer(repository, matches, models)}")
    if models:
        raise CheckpointError(f"{repository} has no GGUF file for {selector!r}; {_offer(repository, models, models)}")
    way_out = f"leave out ':{selector}' to load its safetensors" if file_names.has_weights(listing) else "check the id"
    raise CheckpointError(f"{repository} has no GGUF file of a model; {way_out}")


def _offer(repository: Repository, offered: Sequence[Candidate], models: Sequence[Candidate]) -> str:
    selectors = {model.first: selector_for(model, models) for model in offered[:_MOST_LISTED]}
    choices = [file if selector == file else f"{selector} ({file})" for file, selector in selectors.items()]
    if len(offered) > _MOST_LISTED:
        choices.append(f"and {len(offered) - _MOST_LISTED:,} more")
    return f"name one as in {repository.id}:{selectors[offered[0].first]}, from {', '.join(choices)}"


def _only_choice(snapshot: Path, names: Collection[str], selector: str | None) -> Path | None:
    match candidates(names, selector):
        case [model] if _is_whole(model, snapshot):
            return snapshot / model.first
    return None


def _is_whole(model: Candidate, snapshot: Path) -> bool:
    return all((snapshot / name).is_file() for name in model.files)


def _known_commits(repository: Repository) -> Iterator[tuple[Path, list[str] | None]]:
    """The snapshots of the revision, newest first, each with its listing if there is one.

    Downloading a second file moves the branch to its newest commit, where the first one is not cached.
    """
    if (current := repository.cached_snapshot()) is None:
        return
    yield current, _read_listing(repository, current)
    for path in sorted(_listing_path(repository, current).parent.glob("*.json"), key=_time_written, reverse=True):
        if (earlier := repository.snapshot_of(path.stem)) != current:
            yield earlier, _read_listing(repository, earlier)


def _time_written(path: Path) -> int:
    return path.lstat().st_mtime_ns


def _listing_path(repository: Repository, snapshot: Path) -> Path:
    return repository.cache / ".einloom" / quote(repository.ref, safe="") / f"{snapshot.name}.json"


def _read_listing(repository: Repository, snapshot: Path) -> list[str] | None:
    path = _listing_path(repository, snapshot)
    try:
        return Settings(parse_object(read_document(path), path), path).texts("files")
    except CheckpointError:
        return None


def _files_in(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
