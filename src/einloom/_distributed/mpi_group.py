"""Some ranks of an MPI job: those that run the shards of one replica, or that hold the same shard in each."""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from einloom._backends.links import NO_OFFER, SHARD_GROUPS, Link, LinkEnd, Offer
from einloom._distributed.buffers import Buffers
from einloom._distributed.linking import NO_GPU, Links
from einloom._distributed.process_group import ProcessGroup
from einloom._distributed.waiting import wait
from einloom._errors import Error, ShapeError, ShardingError
from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import upper_bound
from einloom._ir.types import nbytes
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.mpi import LARGEST_COUNT, MpiCall, ShardFunction
from einloom._ops.transfers import TransferKind
from einloom._storage.allocation import allocate
from einloom._storage.dtypes import INT32, INT64, INTEGERS, Array
from einloom._storage.layouts import Cut, slice_along

T = TypeVar("T")
_DATATYPES = {"int32": "INT32_T", "int64": "INT64_T", "float32": "FLOAT", "float64": "DOUBLE"}
_INTENT = "is about to "


def _library_with_symbols(mpi: Any) -> str:
    """Windows does not look for a symbol in a library's dependencies, but finds a loaded library by its name."""
    if sys.platform == "win32":
        return "msmpi.dll" if mpi.get_vendor()[0] == "Microsoft MPI" else "impi.dll"
    return str(mpi.__file__)


class _AbandonedError(Exception):
    """Another rank has left the call, and has had its last word about it. No `Error`, which a call would outlast."""


class MpiGroup(ProcessGroup):
    def __init__(self, mpi: Any, communicator: Any, members: range) -> None:
        """`members` are its ranks as the job numbers them."""
        self._mpi, self._members, self._rank = mpi, members, communicator.rank
        self.count, self.local = communicator.size, range(self._rank, self._rank + 1)
        # A transfer has a lock of its own, since a program runs it on another thread than the one that has the turn.
        self._lock, self._transferring = threading.RLock(), threading.RLock()
        # Apart, so that a message of one kind can never be taken for another, or for one of the user's own.
        self._native, self._python = communicator.Dup(), communicator.Dup()
        self._native.Set_errhandler(mpi.ERRORS_ARE_FATAL)
        self._library, self._process = ctypes.CDLL(_library_with_symbols(mpi)), os.getpid()
        self._buffers = Buffers(self._python)
        self._links = Links(self._python)
        # Of the sharded call that is running.
        self.link: Link | None = None
        self.in_step = False
        SHARD_GROUPS[_as_word(self._native)] = self

    def _turn(self) -> threading.RLock:
        """The lock under which a thread speaks for this rank."""
        self._refuse_forks()
        return self._lock

    def _refuse_forks(self) -> None:
        """A child would take the rank's messages."""
        if os.getpid() != self._process:
            raise ShardingError("MPI does not survive a fork; use shards only in the process that the launcher started")

    def _call(self, function: ShardFunction, symbol: str, datatype: str) -> MpiCall:
        address = ctypes.cast(getattr(self._library, symbol), ctypes.c_void_p).value or 0
        objects = getattr(self._mpi, datatype), self._mpi.SUM, self._native
        return MpiCall(function, self.count, (address, *map(_as_word, objects)))

    def on_host(self, function: ShardFunction, source: Array, target: Array) -> None:
        """The very calls that a compiled `MpiCall` makes, since other ranks may be running that."""
        if function == "all_gather":
            # The program has checked the size, but collectives run even after a failed check.
            own = source.view(np.uint8)[:LARGEST_COUNT]
            self._native.Allgather([own, self._mpi.BYTE], [target.view(np.uint8), own.size, self._mpi.BYTE])
            return
        datatype = getattr(self._mpi, _DATATYPES[source.dtype.name])
        for start in range(0, source.size, LARGEST_COUNT):
            stretch = slice(start, start + LARGEST_COUNT)
            self._native.Allreduce([source[stretch], datatype], [target[stretch], datatype], self._mpi.SUM)

    def emit_all_reduce(self, token: Value, parts: Sequence[Value]) -> tuple[Value, Value]:
        (own,) = parts
        terms = own
        if own.dtype in INTEGERS:  # a library's sums of narrow integers need not wrap
            terms = ew.cast(own, INT64 if own.dtype.itemsize == INT64.itemsize else INT32)
        token, total = emit(self._call("all_reduce", "MPI_Allreduce", _DATATYPES[terms.dtype.name]), token, terms)
        return token, ew.cast(total, own.dtype)

    def emit_all_gather(self, token: Value, parts: Sequence[Value], cut: Cut) -> tuple[Value, Value]:
        padded = emit_one(shapes.Pad(cut.axis, 0, max(cut.sizes)), *parts)
        if upper_bound(size := nbytes(padded.type)) > LARGEST_COUNT:
            check = ew.CheckIndex(0, LARGEST_COUNT, 0, "the bytes of one shard's part in an all-gather")
            token = ew.maximum(token, emit_one(check, ew.lift(size, token.type)))
        token, stacked = emit(self._call("all_gather", "MPI_Allgather", "BYTE"), token, padded)
        rows = [shapes.at_position(stacked, 0, rank) for rank in range(self.count)]
        return token, shapes.concat([shapes.narrow(x, cut.axis, 0, n) for x, n in zip(rows, cut.sizes)], cut.axis)

    def gather(self, parts: Sequence[Array], cut: Cut) -> Array:
        (own,) = parts
        whole = allocate((*own.shape[: cut.axis], sum(cut.sizes), *own.shape[cut.axis + 1 :]), own.dtype)
        with self._turn():
            self.agree(f"reads a split tensor, {whole.dtype}{list(whole.shape)}")
            for rank, span in enumerate(cut.spans):
                place = slice_along(whole, cut.axis, span)
                part = np.array(own, order="C") if rank == self._rank else np.empty(place.shape, own.dtype)
                data = part.reshape(-1).view(np.uint8)
                for start in range(0, data.size, LARGEST_COUNT):
                    self._python.Bcast(data[start : start + LARGEST_COUNT], rank)
                place[...] = part
        return whole

    def announce(self, text: str, offer: Offer = NO_OFFER) -> Announcement:
        return Announcement(self._python, text, offer)

    def _differing(self, text: str) -> list[str]:
        with self._turn():
            return self.announce(text).differing()

    def agree(self, activity: str) -> None:
        if activities := self._differing(activity):
            raise self._disagreement(activities)

    def _agree_on_link(self, activity: str, offer: Offer) -> tuple[Link | None, bool]:
        """`agree`, with the link that all ranks then have, if any, and whether all run one section."""
        announcement = self.announce(activity, offer)
        if activities := announcement.differing():
            raise self._disagreement(activities)
        return self._links.between(announcement.gpus(), offer.end), announcement.all_are_one_section()

    def concur(self, intent: str) -> bool:
        intents = self._differing(_INTENT + intent)
        for rank, said in zip(self._members, intents):
            if not said.startswith(_INTENT):  # but what `together` says at its end
                raise _AbandonedError(f"rank {rank} failed with {said}")
        return not intents

    def _disagreement(self, activities: list[str]) -> Error:
        """An activity's first line says what it is, and any others to what."""
        other = next(rank for rank, found in enumerate(activities) if found != activities[0])
        (first, *of_first), (second, *of_second) = activities[0].split("\n"), activities[other].split("\n")
        one, another = f"rank {self._members[0]}", f"rank {self._members[other]}"
        if first == second:
            a, b = next((a, b) for a, b in zip_longest(of_first, of_second, fillvalue="no more") if a != b)
            return ShapeError(
                f"{one} {first} with {a}, but {another} with {b}; the parts must be alike, so pad them to one shape"
            )
        return ShardingError(
            f"{one} {first}, while {another} {second}; "
            "all ranks must load the same model, make the same calls and read the same split results"
        )

    def transfer(self, kind: TransferKind, description: str, buffers: Sequence[Array]) -> None:
        with self.meeting(description, [buffer.shape for buffer in buffers], None):
            for buffer in buffers:
                self.move(kind, buffer)

    @contextmanager
    def meeting(
        self, description: str, shapes: Collection[tuple[int, ...]], end: LinkEnd | None
    ) -> Iterator[Link | None]:
        self._refuse_forks()
        activity = "\n".join([f"runs {description}", *(f"the shape {list(shape)}" for shape in shapes)])
        with self._transferring:
            yield self._agree_on_link(activity, Offer(end))[0]

    def move(self, kind: TransferKind, buffer: Array) -> None:
        with np.errstate(all="ignore"):
            getattr(self._buffers, kind)(buffer)

    def withdraw(self, cause: str) -> None:
        self._refuse_forks()
        with self._transferring:
            self.announce(cause).differing()

    def together(self, activity: str, work: Callable[[], T], offer: Offer = NO_OFFER) -> T:
        with self._turn():
            # Ranks that entered different programs would wait for ever, or add up unrelated numbers.
            self.link, all_are_one_section = self._agree_on_link(activity, offer)
            self.in_step = self.link is not None and all_are_one_section
            try:
                result = work()
            except _AbandonedError as error:
                raise ShardingError(str(error)) from None
            except Exception as error:
                self._differing(f"{type(error).__name__}: {error}")
                raise
            for rank, failure in zip(self._members, self._differing("")):
                if failure:
                    raise ShardingError(f"rank {rank} failed with {failure}")
        return result

    def exchange(self, activity: str, item: T) -> list[T]:
        with self._turn():
            self.agree(activity)
            items: list[T] = self._python.allgather(item)
        return items


class Announcement:
    """A rank's text, on its way to the others. Only digests travel, unless they differ, and with them offers."""

    def __init__(self, communicator: Any, text: str, offer: Offer) -> None:
        self._communicator, self._text = communicator, text
        (digest,) = np.frombuffer(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), INT64)
        self._own = np.array([digest, offer.end.number if offer.end else NO_GPU, offer.is_one_section], INT64)
        received = np.empty((communicator.size, self._own.size), INT64)
        self._digests, self._gpus, self._one_section = received.T
        self.request = communicator.Iallgather(self._own, received)

    def differing(self) -> list[str]:
        """Each rank's text, or nothing if they are all the same."""
        wait(self.request)
        return self._communicator.allgather(self._text) if len(set(self._digests.tolist())) > 1 else []

    def gpus(self) -> list[int]:
        gpus: list[int] = self._gpus.tolist()
        return gpus

    def all_are_one_section(self) -> bool:
        return bool(self._one_section.all())


def _as_word(mpi_object: Any) -> int:
    """MPICH's handles are ints, some with the top bit set, which must not come out as huge numbers."""
    return ctypes.c_int64(mpi_object.handle).value
