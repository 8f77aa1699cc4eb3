"""The folder of a run: who may write to it, its checkpoint and its log."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from einloom._errors import CheckpointError
from einloom._formats.files import is_scratch, replacing
from einloom._training.checkpoint import TrainingCheckpoint, read_checkpoint

LogEntry = Mapping[str, Any]

_LOCK_FILE = ".einloom-lock.tmp"  # on Windows, which cannot lock a folder


def is_occupied(folder: Path) -> bool:
    """Empty folders do not count, nor what a killed process left of a file that it was writing."""
    if os.path.lexists(folder) and not folder.is_dir():
        return True
    return any(not path.is_dir() and not is_scratch(path) for path in folder.rglob("*"))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # In a folder of its own, since some loaders take every safetensors file beside a config for weights.
        self.checkpoint = path / "checkpoint" / "state.safetensors"
        self.plot = path / "loss.png"
        self._log = path / "log.jsonl"

    def _check_usable(self, resume: bool) -> None:
        if self.checkpoint.exists():
            if not resume:
                raise CheckpointError(f"{self.path} already holds a run; add --resume to go on, or use another --out")
        elif is_occupied(self.path):
            raise CheckpointError(f"{self.path} is not empty and holds no run to --resume; use another --out")

    def saved(self) -> TrainingCheckpoint | None:
        return read_checkpoint(self.checkpoint) if self.checkpoint.exists() else None

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[TrainingCheckpoint | None]:
        """Lock the folder and give its checkpoint. The system drops the lock when the process ends, however it does."""
        self._check_usable(resume)
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with _exclusive(self.path):
                self._check_usable(resume)  # again, now that nobody else can change it
                for leftover in filter(is_scratch, set(self.path.rglob("*")) - {self.path / _LOCK_FILE}):
                    leftover.unlink()
                yield self.saved()
        finally:
            if created and not self.checkpoint.exists():
                with suppress(OSError):
                    self.path.rmdir()

    def rewind_log(self, step: int) -> list[LogEntry]:
        """Drop the lines after `step`, which will be run again, and return the others."""
        entries: list[LogEntry] = []
        for line in self._log.read_bytes().splitlines() if self._log.exists() else ():
            with suppress(ValueError, TypeError, KeyError):  # the last line may have been cut short
                if (entry := json.loads(line))["step"] <= step:
                    entries.append(entry)
        with replacing(self._log) as scratch:
            scratch.write_text("".join(json.dumps(entry) + "\n" for entry in entries), encoding="utf-8")
        return entries

    def log(self, entry: LogEntry, durable: bool) -> None:
        with self._log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
            if durable:
                file.flush()
                os.fsync(file.fileno())


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    try:
        descriptor = _lock(folder)
    except (BlockingIOError, FileExistsError):
        raise CheckpointError(f"another process is training in {folder}; stop it, or use another --out") from None
    try:
        yield
    finally:
        os.close(descriptor)


def _lock(folder: Path) -> int:
    """The lock lasts until the descriptor is closed."""
    if sys.platform == "win32":
        return os.open(folder / _LOCK_FILE, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:  # some network file systems have no locks
        pass
    return descriptor
