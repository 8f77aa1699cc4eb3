"""The memory behind a concrete tensor. Its layout may change; its values never do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import numpy as np

from einloom._ir.sharding import Cut
from einloom._storage import block_formats
from einloom._storage.allocation import address_of, allocate, paged_copy
from einloom._storage.dtypes import Array

if TYPE_CHECKING:
    from einloom._ir.graph import Value
    from einloom._ir.primitive import Primitive


class Accelerator(Protocol):
    name: str

    def run_eagerly(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]: ...


class Panels(NamedTuple):
    """A matrix laid out for contraction: `[ceil(outputs / width), depth, width]`, the last panel padded.

    Logically the elements form `[outputs, depth]` if `outputs_first`, else `[depth, outputs]`.
    With a `format` they are float32, held as `[panels, blocks, bytes]`; see `quantised`.
    If `paired`, as bfloat16 always is, a panel is `[ceil(depth / 2), width, 2]`: neighbours in depth share a word.
    """

    outputs: int
    depth: int
    width: int
    outputs_first: bool
    format: str | None = None
    paired: bool = False

    @property
    def padded_depth(self) -> int:
        return self.depth + self.depth % 2 if self.paired else self.depth

    @property
    def shape(self) -> tuple[int, int, int]:
        panels = -(-self.outputs // self.width)
        if self.format is None:
            return panels, self.padded_depth, self.width
        return panels, self.depth // block_formats.BLOCK, self.width * block_formats.block_bytes(self.format)

    def unpack(self, packed: Array) -> Array:
        if self.format is None:
            words = packed.reshape(len(packed), -1, self.width, 1 + self.paired).transpose(0, 2, 1, 3)
            matrix = words.reshape(-1, self.padded_depth)[: self.outputs, : self.depth]
        else:
            matrix = block_formats.dequantise(
                block_formats.rows_of(packed, self.width, self.outputs), self.format, self.depth
            )
        return np.ascontiguousarray(matrix if self.outputs_first else matrix.T)


class Block:
    """Contiguous bytes in one layout. Native code holds a block for a whole call, whatever its storage does."""

    __slots__ = ("address", "array", "layout", "state")

    def __init__(self, array: Array, layout: Panels | None = None, owned: bool = True) -> None:
        self.array = array
        self.address = address_of(array)
        self.layout = layout
        self.state: Panels | bool = layout or owned  # its layout, or else whether it may be given one


def contiguous_copy(array: Array) -> Array:
    copy = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy


class Storage:
    """Holds a strided array until native code needs it, and a `Block` from then on.

    `exclusive` says that nothing else can see the memory, so that donating may overwrite it.
    `volatile` marks the outputs of a bound executable, which each run overwrites.
    `pager` drops the memory from the resident set, if it is mapped from a file and so can come back.
    `parts` are the same values as the local shards hold them.
    `device` is where the values are, and so where operations on them run, unless that is the host.
    """

    __slots__ = ("_held", "device", "exclusive", "pager", "parts", "shape", "volatile")

    def __init__(self, held: Array | Block, exclusive: bool = False, pager: Callable[[], None] | None = None) -> None:
        self._held = held
        self.pager = pager
        self.parts: tuple[Cut, Sequence[Storage]] | None = None
        self.shape: tuple[int, ...] = held.array.shape if isinstance(held, Block) else held.shape
        self.exclusive = exclusive
        self.volatile = False
        self.device: Accelerator | None = None

    def backing(self) -> Array:
        """The memory itself, in whatever layout it has."""
        held = self._held
        return held.array if isinstance(held, Block) else held

    def view(self) -> Array:
        """The logical array, sharing memory where it can."""
        self.exclusive = False
        return self.peek()

    def peek(self) -> Array:
        """The logical array, valid only until the tensor is donated."""
        held = self._held
        if not isinstance(held, Block):
            return held
        return held.array if held.layout is None else held.layout.unpack(held.array).reshape(self.shape)

    def read(self) -> Array:
        """The logical array, which will not change later."""
        return self.view().copy() if self.volatile else self.view()

    def share(self) -> Storage:
        """A storage for a second tensor with these values."""
        self.exclusive = False
        return Storage(self.read()) if self.volatile else self

    def block(self) -> Block:
        held = self._held
        if not isinstance(held, Block):
            held = self._held = Block(held if held.flags.c_contiguous else contiguous_copy(held))
        return held

    def repack(self, packed: Block) -> None:
        self._held, self.exclusive = packed, False
        self.drop_pages()
        self.pager = None

    def part(self, axis: int, span: range) -> Storage:
        """The values in a range of one axis, for a shard."""
        view = self.peek()[(*[slice(None)] * axis, slice(span.start, span.stop))]
        if view.flags.c_contiguous:
            self.exclusive = False
            return Storage(view, pager=self.pager)
        return Storage(paged_copy(view), exclusive=True)

    def place(self) -> object:
        """Equal for two storages if one has taken over the other's memory."""
        return address_of(self.backing()) if self.backing().size else None

    def drop_pages(self) -> None:
        if self.pager is not None:
            self.pager()


# An argument of a compiled program: a tensor's storage, which may be repacked or donated, or a borrowed array.
Source: TypeAlias = Storage | Array
