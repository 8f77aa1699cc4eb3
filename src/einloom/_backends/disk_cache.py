"""Object files on disk. Whatever goes wrong here costs a compilation and nothing else."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

LARGEST_SIZE = 256 << 20
_WRITES_BETWEEN_SWEEPS = 256
_DIGEST_BYTES = 32

_writes = 0


def cache_folder() -> Path:
    if setting := os.environ.get("EINLOOM_CACHE"):
        return Path(os.path.expanduser(setting))
    platform: str = sys.platform
    default = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(platform, "~/.cache")
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default)) / "einloom"


def _folder() -> Path:
    return cache_folder() / "kernels"


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    try:
        with open(_folder() / key, "rb") as file:
            status = os.fstat(file.fileno())
            # An entry is code that we run, so it counts only if nobody else could have written it.
            if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
                return None
            stored = file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(_folder() / key)
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if digest == _digest(key, content) else None


def write(key: str, content: bytes) -> None:
    global _writes
    folder = _folder()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, content) + content)
            os.replace(temporary, folder / key)
        except BaseException:
            os.unlink(temporary)
            raise
        if _writes % _WRITES_BETWEEN_SWEEPS == 0:
            sweep()
        _writes += 1


def sweep() -> None:
    """Delete the entries that were used longest ago, until the rest fit."""
    entries = [(entry.stat(), entry.path) for entry in os.scandir(_folder())]
    excess = sum(status.st_size for status, _ in entries) - LARGEST_SIZE
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess <= 0:
            break
        os.unlink(path)
        excess -= status.st_size
