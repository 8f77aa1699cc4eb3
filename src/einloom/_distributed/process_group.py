"""The processes that run the shards of a program, and what they do together outside it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import numpy as np

from einloom._backends.links import NO_OFFER, Offer
from einloom._compiler.partition.collectives import Threads, Transport
from einloom._storage.dtypes import Array
from einloom._storage.layouts import Cut

T = TypeVar("T")


class ProcessGroup(Transport):
    @property
    def is_distributed(self) -> bool:
        return len(self.local) < self.count

    @property
    def leads(self) -> bool:
        """Whether this is the group's first process. A replica's samples; the job's prints and writes files."""
        return 0 in self.local

    @abstractmethod
    def gather(self, parts: Sequence[Array], cut: Cut) -> Array:
        """An all-gather now, outside any program."""

    @abstractmethod
    def agree(self, activity: str) -> None:
        """Raise in every process unless all of them give the same description."""

    @abstractmethod
    def together(self, activity: str, work: Callable[[], T], offer: Offer = NO_OFFER) -> T:
        """Do work that has collectives in it. If it raises in one process, it does in all."""

    @abstractmethod
    def exchange(self, activity: str, item: T) -> list[T]:
        """Each process's item."""

    def replica(self, shards: int) -> ProcessGroup:
        """Of a whole job: the processes that run one copy of a program in that many shards with this one."""
        return OneProcess(shards)

    def watching(self, on_silence: Callable[[str], None], seconds: float = 10) -> AbstractContextManager[None]:
        """For every process to enter. Meanwhile, if one is silent for so long, the others are told so, once."""
        return nullcontext()

    def ending_on_silence(self, seconds: float) -> AbstractContextManager[None]:
        """`watching` that ends the job. A launcher notices a process that dies, but not a machine that goes away."""
        return nullcontext()


class OneProcess(Threads, ProcessGroup):
    """This process runs every shard, so there is nobody to wait for."""

    def gather(self, parts: Sequence[Array], cut: Cut) -> Array:
        return np.concatenate(parts, cut.axis)

    def agree(self, activity: str) -> None:
        pass

    def together(self, activity: str, work: Callable[[], T], offer: Offer = NO_OFFER) -> T:
        return work()

    def exchange(self, activity: str, item: T) -> list[T]:
        return [item]
