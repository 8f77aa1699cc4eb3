"""From a Hugging Face id to a folder in the shared hub cache."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from einloom._errors import CheckpointError, warn
from einloom._formats import file_names

_LISTING_TIMEOUT_SECONDS = 20


def fetch(repo_id: str, needed_documents: Callable[[Path], Collection[str]]) -> Path:
    """The folder of a repository, downloaded unless it is cached.

    `needed_documents` sees the path of config.json first, and raises if the rest is not worth downloading.
    """
    if (cached := _cached_snapshot(repo_id)) is None:
        return _explained(repo_id, lambda: _download(repo_id, needed_documents), fallback=None)
    # Another library may have cached the weights without, say, the tokenizer or the way of pooling.
    needed = needed_documents(cached / file_names.CONFIG)
    if not _unsettled(cached, needed):
        return cached
    folder = _explained(repo_id, lambda: _download(repo_id, needed_documents), fallback=cached)
    if folder is cached and (unknown := _unsettled(cached, needed)):
        message = f"the hub cannot be asked whether {repo_id} has {', '.join(unknown)}; loading its cached copy without"
        warn(message)
    return folder


def _unsettled(snapshot: Path, names: Collection[str]) -> list[str]:
    return [name for name in names if not (snapshot / name).is_file() and not _absence_marker(snapshot, name).exists()]


def fetch_config(repo_id: str) -> Path:
    if (snapshot := _main_snapshot(repo_id)) and (snapshot / file_names.CONFIG).is_file():
        return snapshot / file_names.CONFIG
    from huggingface_hub import hf_hub_download

    return _explained(repo_id, lambda: Path(hf_hub_download(repo_id, file_names.CONFIG)), fallback=None)


def _explained(repo_id: str, download: Callable[[], Path], fallback: Path | None) -> Path:
    from huggingface_hub.errors import HFValidationError

    try:
        return download()
    except CheckpointError:
        raise
    except HFValidationError as error:
        raise CheckpointError(f"{repo_id} is neither a folder nor a valid Hugging Face id (owner/name)") from error
    except Exception as error:  # the client's failures, from HTTP, Xet and the disk, share no narrower base
        if fallback:
            return fallback
        raise CheckpointError(_explain(repo_id, error)) from error


def _repository_cache(repo_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"


def _main_snapshot(repo_id: str) -> Path | None:
    """This reads the cache's documented layout, because importing the client takes longer than loading a model."""
    repository = _repository_cache(repo_id)
    try:
        return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None


def _cached_snapshot(repo_id: str) -> Path | None:
    """The cached main revision, if it has the config and all the weights."""
    if (snapshot := _main_snapshot(repo_id)) is None:
        return None
    needed = {file_names.WEIGHTS}
    if not (snapshot / file_names.WEIGHTS).is_file() and (snapshot / file_names.WEIGHTS_INDEX).is_file():
        needed = set(file_names.read_index(snapshot / file_names.WEIGHTS_INDEX).values())
    return snapshot if all((snapshot / name).is_file() for name in (file_names.CONFIG, *needed)) else None


def _absence_marker(snapshot: Path, name: str) -> Path:
    """The cache's record that a revision has no such file."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / name


def _download(repo_id: str, check_config: Callable[[Path], object]) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    listing = HfApi().model_info(repo_id, timeout=_LISTING_TIMEOUT_SECONDS)
    names = {sibling.rfilename for sibling in listing.siblings or ()}
    file_names.require_checkpoint(repo_id, names)

    # Asking for the main branch records its commit in the cache; the other files are then pinned to that commit.
    config = Path(hf_hub_download(repo_id, file_names.CONFIG))
    check_config(config)
    snapshot = config.parent

    def download(name: str) -> Path:
        # The client draws its progress bars only on a terminal, so a log gets this line at least.
        if name.endswith(".safetensors") and not os.path.exists(snapshot / name):
            print(f"Downloading {name} from {repo_id}", file=sys.stderr)
        return Path(hf_hub_download(repo_id, name, revision=snapshot.name))

    for name in file_names.DOCUMENTS:
        if name in names:
            download(name)
            continue
        with suppress(OSError):
            marker = _absence_marker(snapshot, name)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    # The weights come last, so that an interrupted download never looks complete.
    if file_names.WEIGHTS in names:
        download(file_names.WEIGHTS)
    else:
        for name in sorted(set(file_names.read_index(download(file_names.WEIGHTS_INDEX)).values())):
            download(name)
    return snapshot


def _explain(repo_id: str, error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo_id} is gated: accept its terms on its Hugging Face page, then {log_in}"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
        return (
            f"{repo_id} is neither a folder nor a Hugging Face repository that you can read; "
            f"check the spelling or, if it is private, {log_in}"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo_id} is neither a folder nor a cached model, and HF_HUB_OFFLINE is set; unset it to download"
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"cannot download {repo_id} ({cause}); check the connection and the free disk space, or give a folder"
