"""What a compiled program offers, wherever it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from einloom._ir.graph import Value
from einloom._storage.storage import Source


class Prepared(Protocol):
    """A call with its arguments and results in place. It can run any number of times."""

    results: list[Value]

    def run(self) -> None: ...


class Runnable(Protocol):
    def prepare(self, arguments: Sequence[Source], extents: tuple[int, ...]) -> Prepared: ...

    def arena_bytes(self, extents: tuple[int, ...]) -> int: ...
