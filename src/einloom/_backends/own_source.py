"""Digests of einloom's own source, with which a cache's key says what code made an entry."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from einloom._errors import Error
from einloom._imported import IMPORTED_AT

PACKAGE = Path(__file__).parents[1]


class OwnSource:
    """Some of the package's files and folders."""

    def __init__(self, parts: Sequence[str], package: Path = PACKAGE) -> None:
        self.parts, self._package = parts, package
        self._module_prefixes = tuple(f"einloom.{part.removesuffix('.py').replace('/', '.')}." for part in parts)

    @cached_property
    def digest(self) -> str | None:
        """None if no key can vouch for the code that runs: there is no source, as in a frozen application, or an
        upgrade or an edit has changed it under this process."""
        if not Path(__file__).with_suffix(".py").is_file():
            return None
        digest = hashlib.sha256()
        for path in self._paths:
            with open(path, "rb", buffering=0) as file:
                digest.update(file.read() + b"\0")
        return None if self.has_changed() else digest.hexdigest()

    def has_changed(self) -> bool:
        """Ask before writing an entry, since modules are imported as they are needed."""
        try:
            # A time in the future comes from another machine's clock, and says nothing.
            return any(IMPORTED_AT < os.stat(path).st_ctime <= time.time() for path in self._paths)
        except OSError:
            return True

    def has_module(self, name: str) -> bool:
        return f"{name}.".startswith(self._module_prefixes)

    @cached_property
    def _paths(self) -> list[str]:
        paths = []
        for part in self.parts:
            own = sorted(_python_files(str(self._package / part)))
            if not own:  # edits to what it stood for would go unseen, and stale code would run
                raise Error(f"the cache's key needs {part}, which {self._package} lacks; reinstall einloom")
            paths += own
        return paths


def _python_files(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))
