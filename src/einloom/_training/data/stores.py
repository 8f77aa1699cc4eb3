"""Examples in flat arrays, so that a data set takes four bytes for each token and no object for each example."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

E = TypeVar("E")  # an example


class IntRows:
    """Rows of any length, end to end."""

    def __init__(self) -> None:
        self._values, self._starts = array("i"), array("q", [0])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def append(self, row: ArrayLike) -> None:
        self._values.frombytes(np.asarray(row, np.int32).tobytes())
        self._starts.append(len(self._values))

    def __getitem__(self, index: int) -> NDArray[np.int32]:
        """A copy."""
        return np.frombuffer(self._values[self._starts[index] : self._starts[index + 1]], np.int32)


class ExampleStore(ABC, Generic[E]):
    """Keeps one kind of example, and knows what there is to say of it."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> E: ...

    @abstractmethod
    def append(self, example: E) -> None: ...

    @abstractmethod
    def digest(self, example: E) -> bytes:
        """All of it that a run depends on. Checkpoints keep a hash of this."""

    @abstractmethod
    def shown(self, example: E) -> Iterator[tuple[str, str]]:
        """Its texts, each after a word or two that say what part it plays."""

    @abstractmethod
    def summary(self, examples: Sequence[E]) -> str: ...

    def targets(self, example: E) -> int:
        """How many of its tokens are predicted."""
        return 0


class StoredExamples(Sequence[E]):
    """Some of a store's examples, each made when it is asked for."""

    def __init__(self, store: ExampleStore[E], indices: range | NDArray[np.intp]) -> None:
        self.store, self.indices = store, indices

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> E: ...

    @overload
    def __getitem__(self, index: slice) -> StoredExamples[E]: ...

    def __getitem__(self, index: int | slice) -> E | StoredExamples[E]:
        if isinstance(index, slice):
            return StoredExamples(self.store, self.indices[index])
        return self.store[int(self.indices[index])]

    def __iter__(self) -> Iterator[E]:
        return (self.store[int(index)] for index in self.indices)
