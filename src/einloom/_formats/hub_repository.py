"""One revision of a repository on the Hugging Face hub: what the shared cache has of it, and how to get more.

The cache is read by its documented layout, because importing the client takes longer than loading a model.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from einloom._errors import CheckpointError
from einloom._records import record

_LISTING_TIMEOUT_SECONDS = 20
_COMMIT = re.compile("[0-9a-f]{40}")
_WEIGHT_SUFFIXES = (".safetensors", ".gguf")


class DownloadError(CheckpointError):
    """The hub did not give what it was asked for, so a cached copy may have to do."""


@record
class Repository:
    id: str
    revision: str | None = None  # a branch, a tag or a commit; by default the main branch

    def __str__(self) -> str:
        return self.id if self.revision is None else f"{self.id} at {self.revision}"

    @property
    def ref(self) -> str:
        return self.revision or "main"

    @property
    def cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"models--{self.id.replace('/', '--')}"

    def snapshot_of(self, commit: str) -> Path:
        return self.cache / "snapshots" / commit

    def cached_snapshot(self) -> Path | None:
        """The folder of the commit that the revision meant when it was last asked for. It may lack any file."""
        if _COMMIT.fullmatch(self.ref):
            return self.snapshot_of(self.ref)
        try:
            return self.snapshot_of((self.cache / "refs" / self.ref).read_text().strip())
        except (OSError, ValueError):
            return None

    def list_files(self, selector: str | None = None) -> set[str]:
        """`selector` is the tag or the name that is being looked for, for messages."""
        from huggingface_hub import HfApi

        with self._explained(selector):
            listing = HfApi().model_info(self.id, revision=self.revision, timeout=_LISTING_TIMEOUT_SECONDS)
        return {sibling.rfilename for sibling in listing.siblings or ()}

    def download(self, name: str, snapshot: Path | None = None) -> Path:
        """The snapshot that now has the file: the one given, or else that of the commit which the revision means now.

        The latter records the commit in the cache. Pass its result on, so that all files are of one commit.
        """
        from huggingface_hub import hf_hub_download

        if not name.isprintable():  # the client's progress bar shows it
            raise CheckpointError(f"{self} has a file called {name!r}, which is not a name that can be downloaded")
        known = snapshot or self.cached_snapshot()
        # The client draws its progress bars only on a terminal, so a log gets this line at least.
        if name.lower().endswith(_WEIGHT_SUFFIXES) and not (known and os.path.exists(known / name)):
            print(f"Downloading {name} from {self}", file=sys.stderr)
        with self._explained():
            path = Path(hf_hub_download(self.id, name, revision=snapshot.name if snapshot else self.revision))
        return path.parents[len(PurePosixPath(name).parts) - 1]

    @contextmanager
    def _explained(self, selector: str | None = None) -> Iterator[None]:
        from huggingface_hub.errors import HFValidationError

        try:
            yield
        except HFValidationError as error:
            raise CheckpointError(f"{self.id} is neither a folder nor a valid Hugging Face id (owner/name)") from error
        except Exception as error:  # the client's failures, from HTTP, Xet and the disk, share no narrower base
            raise DownloadError(self._explain(error, selector)) from error

    def _explain(self, error: Exception, selector: str | None) -> str:
        from huggingface_hub import errors

        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return f"{self.id} is gated: accept its terms on its Hugging Face page, then {log_in}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.id} has no revision {self.ref!r}; give one of its branches, tags or commits"
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
            return (
                f"{self.id} is neither a folder nor a Hugging Face repository that you can read; "
                f"check the spelling or, if it is private, {log_in}"
            )
        wanted = f"{self}" if selector is None else f"{selector!r} of {self}"
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"{wanted} is neither a folder nor a cached model, and HF_HUB_OFFLINE is set; unset it to download"
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"cannot download {wanted} ({cause}); check the connection and the free disk space, or give a folder"
