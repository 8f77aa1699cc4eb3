"""What is slow to make, kept on disk. Whatever goes wrong here costs making it again and nothing else."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, get_args

EntryKind: TypeAlias = Literal["kernels", "programs", "vocabularies"]  # each has a folder
KINDS: tuple[EntryKind, ...] = get_args(EntryKind)
LARGEST_SIZE = 512 << 20
_BYTES_BETWEEN_SWEEPS = 4 << 20  # on average
_DIGEST_BYTES = 32
# An entry, or one that is being written. The folder may be anywhere, so no other file in it is ours to delete.
_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.\w+)?")


class CacheEntry(NamedTuple):
    last_use: float
    size: int
    path: str


def cache_folder() -> Path:
    if setting := os.environ.get("EINLOOM_CACHE"):
        return Path(os.path.expanduser(setting))
    platform: str = sys.platform
    default = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(platform, "~/.cache")
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default)) / "einloom"


def path_of(key: str, kind: EntryKind = "kernels") -> Path:
    return cache_folder() / kind / hashlib.sha256(key.encode()).hexdigest()


def _digest(path: Path, content: bytes) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(content)
    return digest.digest()


def read(key: str, kind: EntryKind = "kernels") -> bytes | None:
    path = path_of(key, kind)
    try:
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            # An entry is code that we run, so it counts only if nobody else could have written it.
            if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
                return None
            digest, content = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content if digest == _digest(path, content) else None


def write(key: str, content: bytes, kind: EntryKind = "kernels") -> None:
    import tempfile  # which a start with a warm cache does without

    path = path_of(key, kind)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_digest(path, content), content])
            os.replace(temporary, path)
        except BaseException:
            os.unlink(temporary)
            raise
        # Listing a full cache is slow, so an entry's name draws lots for it, with odds that grow with its size.
        if int(path.name, 16) % _BYTES_BETWEEN_SWEEPS < len(content):
            shrink_to(LARGEST_SIZE)


def entries(kind: EntryKind) -> list[CacheEntry]:
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(cache_folder() / kind) as files:
        for file in files:
            with contextlib.suppress(FileNotFoundError):  # another process may be deleting too
                if _OWN_NAME.fullmatch(file.name) and file.is_file():
                    found.append(CacheEntry(file.stat().st_mtime, file.stat().st_size, file.path))
    return found


def shrink_to(size: int) -> None:
    """Delete the entries that were used longest ago, until the rest fit."""
    total = 0
    for entry in sorted((entry for kind in KINDS for entry in entries(kind)), reverse=True):
        total += max(entry.size, 1)
        if total > size:
            Path(entry.path).unlink(missing_ok=True)
