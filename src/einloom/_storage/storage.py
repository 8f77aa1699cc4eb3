"""The memory behind a concrete tensor. Its layout may change; its values never do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from einloom._storage.allocation import address_of, allocate, allocate_pages, paged_copy
from einloom._storage.dtypes import Array, DType
from einloom._storage.encoding import Encoding
from einloom._storage.layouts import Cut, Layout, slice_along


class Memory:
    """Where values lie: with the host, or on an accelerator. It has the name of the device that works on it."""

    name = "cpu"


HOST_MEMORY = Memory()


class HostBytes:
    """Contiguous bytes in one layout. Native code holds them for a whole call, whatever their storage does."""

    __slots__ = ("address", "array", "layout", "state")

    def __init__(self, array: Array, layout: Layout | None = None, owned: bool = True) -> None:
        self.array = array
        self.address = address_of(array)
        self.layout = layout
        self.state: Layout | bool = layout or owned  # its layout, or else whether it may be given one


def contiguous_copy(array: Array) -> Array:
    copy = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy


class Storage:
    """Holds a strided array until native code needs it, and `HostBytes` from then on.

    `pager` drops the memory from the resident set, if it is mapped from a file and so can come back.
    `parts` are the same values as the local shards hold them.

    Only this class decides who may overwrite the memory. A storage is exclusive from its making or never, and stops
    being so for good with `mark_shared`, which everything that hands out the memory calls.
    """

    __slots__ = ("_exclusive", "_held", "_volatile", "encoding", "memory", "pager", "parts", "shape")

    def __init__(
        self, held: Array | HostBytes, exclusive: bool = False, pager: Callable[[], None] | None = None
    ) -> None:
        self._held = held
        self._exclusive = exclusive
        self._volatile = False
        self.encoding: Encoding | None = None
        self.pager = pager
        self.parts: tuple[Cut, Sequence[Storage]] | None = None
        self.shape: tuple[int, ...] = held.array.shape if isinstance(held, HostBytes) else held.shape
        self.memory = HOST_MEMORY

    @property
    def on_host(self) -> bool:
        return self.memory is HOST_MEMORY

    @property
    def exclusive(self) -> bool:
        """Whether nothing else can see the memory, so that donating may overwrite it."""
        return self._exclusive

    @property
    def volatile(self) -> bool:
        """Whether it is an output of a bound executable, which each run overwrites."""
        return self._volatile

    def mark_shared(self) -> None:
        self._exclusive = False

    def mark_volatile(self) -> None:
        """It reads as zeros until the first run, and stays in the layout that runs write."""
        self._exclusive, self._volatile = False, True
        if self.on_host:
            array = self.backing()
            array[...] = 0
            self._held = HostBytes(array, owned=False)

    def backing(self) -> Array:
        """The memory itself, in whatever layout it has."""
        held = self._held
        return held.array if isinstance(held, HostBytes) else held

    def view(self) -> Array:
        """The logical array, sharing memory where it can."""
        self.mark_shared()
        return self.peek()

    def peek(self) -> Array:
        """The logical array, valid only until the tensor is donated."""
        held = self._held
        if not isinstance(held, HostBytes):
            return held
        return held.array if held.layout is None else held.layout.unpack(held.array).reshape(self.shape)

    def read(self) -> Array:
        """The logical array, which will not change later."""
        return self.view().copy() if self._volatile else self.view()

    def share(self) -> Storage:
        """A storage for a second tensor with these values."""
        self.mark_shared()
        return Storage(self.read()) if self._volatile else self

    def host_bytes(self) -> HostBytes:
        held = self._held
        if not isinstance(held, HostBytes):
            held = self._held = HostBytes(held if held.flags.c_contiguous else contiguous_copy(held))
        return held

    def repack(self, packed: HostBytes) -> None:
        self._held = packed
        self.mark_shared()
        self.drop_pages()
        self.pager = None

    def part(self, axis: int, span: range) -> Storage:
        """The values in a range of one axis, for a shard."""
        view = slice_along(self.peek(), axis, span)
        if view.flags.c_contiguous:
            self.mark_shared()
            return Storage(view, pager=self.pager)
        return Storage(paged_copy(view), exclusive=True)

    def identity(self) -> object:
        """Equal for two storages if one has taken over the other's memory."""
        return address_of(self.backing()) if self.backing().size else None

    def drop_pages(self) -> None:
        if self.pager is not None:
            self.pager()


class Untouched(Storage):
    """Memory whose values do not matter yet, and which costs nothing until it is written. Nor do its parts."""

    __slots__ = ()

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        super().__init__(allocate_pages(shape, dtype), exclusive=True)

    def part(self, axis: int, span: range) -> Storage:
        return Storage(allocate_pages(slice_along(self.backing(), axis, span).shape, self.backing().dtype), True)


# An argument of a compiled program: a tensor's storage, which may be repacked or donated, or a borrowed array.
Source: TypeAlias = Storage | Array


def values_on_host(source: Source) -> Array:
    return source.peek() if isinstance(source, Storage) else source
