"""What a device and a group of ranks know of each other, so that collectives can go straight from GPU to GPU.

Any rank may lack the library, share its GPU or run on another kind of device, and all must go the same way. So no
program is compiled for a link. The ranks say where they are whenever they meet anyway, and get one if all can have it.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

from einloom._backends.residency import Resident
from einloom._ops.mpi import ShardFunction
from einloom._ops.transfers import TransferKind
from einloom._storage.dtypes import Array, DType


class Link(Protocol):
    """Joins this rank's GPU to those of the others in a group. All must make the same calls."""

    def enqueue(self, function: ShardFunction, source: int, target: int, count: int, dtype: DType) -> None:
        """What an `MpiCall` does, between two addresses on the GPU, in the order of its stream."""

    def transfer(self, kind: TransferKind, buffer: Resident) -> None:
        """What a `Transfer` does to a buffer, in place, with the bits that it has on the host."""


class LinkEnd(Protocol):
    """A GPU, in a process that has the library for links."""

    number: int  # among those of its process
    identity: bytes  # among those of all hosts
    version: str  # of the library

    def invitation(self) -> bytes:
        """Made by one rank, for all to join with."""

    def join(self, invitation: bytes, rank: int, count: int) -> Link: ...


class Offer(NamedTuple):
    """What a rank brings to a call with collectives."""

    end: LinkEnd | None = None
    is_one_section: bool = False


NO_OFFER = Offer()


class ShardGroup(Protocol):
    """The ranks that run the shards of a program, as a section sees them during a call."""

    count: int
    link: Link | None
    in_step: bool  # whether they have a link and the call is one section in every rank, so that they can `concur`

    def concur(self, intent: str) -> bool:
        """Whether all ranks intend the same. Raises if one has failed instead."""

    def on_host(self, function: ShardFunction, source: Array, target: Array) -> None:
        """What an `MpiCall` does."""


SHARD_GROUPS: dict[int, ShardGroup] = {}  # by the communicator that their `MpiCall`s name
