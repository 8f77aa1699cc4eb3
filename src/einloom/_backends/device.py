"""What every device offers, the CPU included: a compiler for graphs, and memory for tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from einloom._backends import dlpack
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph
from einloom._ir.value import Value
from einloom._storage.dtypes import DType
from einloom._storage.storage import Source, Storage


class Prepared(Protocol):
    """A call with its arguments and results in place. It can run any number of times."""

    results: list[Value]

    def run(self) -> None: ...

    def rebind(self, leading: Sequence[Source], extents: tuple[int, ...]) -> None:
        """Replace the first arguments, which no result may overwrite, and the extents.

        The other arguments must keep their shapes. `results` are made anew, but those in donated memory stay there.
        """


class Runnable(Protocol):
    """A compiled graph. `extents` are the values of its symbols."""

    def prepare(self, arguments: Sequence[Source], extents: tuple[int, ...]) -> Prepared: ...

    def arena_bytes(self, extents: tuple[int, ...]) -> int: ...


class Device(ABC):
    name: str
    replays = False  # whether a call is much quicker for extents that it has run with before

    @abstractmethod
    def compile(self, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int] = ()) -> Runnable:
        """The one way from a traced graph to code. The results may overwrite the `donated` inputs."""

    def compiling_for(self, arguments: Sequence[Source]) -> AbstractContextManager[None]:
        """Surrounds tracing, compiling and preparing a first call, so that the device can get ready meanwhile."""
        return nullcontext()

    def sparing_the_compiler(self) -> AbstractContextManager[None]:
        """Surrounds small programs that run once. A device whose compiler is very slow may leave them unfused."""
        return nullcontext()

    @abstractmethod
    def place(self, storage: Storage, dtype: DType, lazily: bool = False) -> Storage:
        """The same values on this device. With `lazily` they may stay where they are until they are needed."""

    @abstractmethod
    def buffer_sizes(self) -> list[int]:
        """The bytes of each buffer that live tensors hold here."""

    @abstractmethod
    def export(self, storage: Storage, **options: Any) -> Any:
        """A DLPack capsule for a tensor that lies here."""

    def dlpack_device(self, storage: Storage | None) -> tuple[int, int]:
        """Where the memory of that capsule will be."""
        return dlpack.HOST, 0

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Its lines in `einloom info`, by label."""

    def particulars(self) -> dict[str, str]:
        """What a bug report should say of the hardware. Nothing in it may identify the user."""
        return self.describe()

    def versions(self) -> dict[str, str]:
        """Of the drivers and libraries that it loads."""
        return {}
