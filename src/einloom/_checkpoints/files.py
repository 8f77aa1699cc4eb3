"""Bounded reads and atomic writes, with failures reported as CheckpointError."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from einloom._errors import CheckpointError, DTypeError

# The largest published tokenizer.json files are a third of this.
MAX_DOCUMENT_BYTES = 100_000_000


def as_path(path: object, what: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"{what} must be a string or a path, not {type(path).__name__}")
    return Path(os.path.expanduser(path))


def read_document(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_DOCUMENT_BYTES:
                raise CheckpointError(f"{path} has {size:,} bytes, over the limit of {MAX_DOCUMENT_BYTES:,}")
            return file.read(size)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def decode_text(content: bytes, origin: object) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{origin} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from error


def parse_json(content: bytes, origin: object) -> object:
    """`origin` says in messages where it came from."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{origin} is not valid JSON ({error}); repair it or fetch it again") from error


def parse_object(content: bytes, origin: object) -> dict[str, Any]:
    parsed = parse_json(content, origin)
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{origin} must hold a JSON object, not {type(parsed).__name__}")
    return parsed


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
        scratch.replace(path)
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()
