"""Bounded reads and atomic writes, with failures reported as CheckpointError."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from einloom._errors import CheckpointError, DTypeError
from einloom._formats.bounded_json import MAX_NESTING, loads
from einloom._formats.text_file import decode

# The largest published tokenizer.json files are a third of this.
MAX_DOCUMENT_BYTES = 100_000_000
_TRIES_ON_WINDOWS = 20


def as_path(path: object, what: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"{what} must be a string or a path, not {type(path).__name__}")
    return Path(os.path.expanduser(path))


def read_document(path: Path) -> bytes:
    """A text file in plain UTF-8, however it was saved, or the bytes of a small module's weights."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file")
        if status.st_size > MAX_DOCUMENT_BYTES:
            raise CheckpointError(f"{path} has {status.st_size:,} bytes, over the limit of {MAX_DOCUMENT_BYTES:,}")
        with path.open("rb") as file:
            content = file.read(status.st_size)
        return content if path.suffix == ".safetensors" else decode(content, path, CheckpointError).encode()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def parse_json(content: bytes, origin: object, max_nesting: int = MAX_NESTING) -> object:
    """`origin` says in messages where it came from."""
    try:
        return loads(content.decode(), max_nesting)
    except ValueError as error:
        raise CheckpointError(f"{origin} is not valid JSON ({error}); repair it or fetch it again") from error


def parse_object(content: bytes, origin: object, max_nesting: int = MAX_NESTING) -> dict[str, Any]:
    parsed = parse_json(content, origin, max_nesting)
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{origin} must hold a JSON object, not {type(parsed).__name__}")
    return parsed


def is_same_folder(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return False


def is_scratch(path: Path) -> bool:
    return path.match(".einloom-*.tmp")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch file to fill, which then takes the place of `path` in one step, or not at all."""
    scratch = path.parent / f".einloom-{os.urandom(8).hex()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        _rename(scratch, path)
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while anyone has the target open, as a virus scanner does for a moment."""
    for _ in range(_TRIES_ON_WINDOWS if os.name == "nt" else 0):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.1)
    source.replace(target)
