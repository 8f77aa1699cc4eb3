"""The memory that tensors hold on an accelerator."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom._ir.value import Value
from einloom._storage.block_table import BlockFormat
from einloom._storage.dtypes import FLOAT32, Array, DType
from einloom._storage.encoding import Encoding
from einloom._storage.quantised_storage import InBlocks, QuantisedStorage
from einloom._storage.storage import HostBytes, Memory, Source, Storage, values_on_host

_NOTHING = np.empty(0)


class Allocation:
    """Bytes on an accelerator, which are freed when their last holder goes. An empty one has no handle."""

    __slots__ = ("handle", "memory", "nbytes")

    def __init__(self, memory: AcceleratorMemory, handle: Any, nbytes: int, counted: bool = True) -> None:
        """A program's own constants and working memory are not `counted` among the tensors' buffers."""
        self.memory, self.handle, self.nbytes = memory, handle, nbytes
        if counted and handle is not None:
            memory.live[id(self)] = nbytes

    def free(self) -> None:
        handle, self.handle = self.handle, None
        if handle is not None:
            self.memory.live.pop(id(self), None)
            self.memory.release(handle)

    __del__ = free


class AcceleratorMemory(Memory, ABC):
    is_unified = True  # whether the host reads it without a trip over a bus

    def __init__(self) -> None:
        self.live: dict[int, int] = {}  # the bytes of each buffer

    @abstractmethod
    def upload(self, array: Array, *, into: Allocation | None = None, counted: bool = True) -> Allocation:
        """`into` is an earlier upload of the same size, whose memory may be used again."""

    @abstractmethod
    def download(self, allocation: Allocation, dtype: DType, shape: tuple[int, ...]) -> Array: ...

    @abstractmethod
    def copy(self, allocation: Allocation) -> Allocation: ...

    @abstractmethod
    def release(self, handle: Any) -> None:
        """Runs in a finaliser, and so in any thread and at any moment."""

    def holds(self, format_: BlockFormat) -> bool:
        """Whether a tensor in this format stays in blocks here. Any other becomes floats."""
        return False

    def upload_blocks(
        self, rows: Array, format_: BlockFormat, *, into: Allocation | None = None, counted: bool = True
    ) -> Allocation:
        """A file's rows, `[outputs, blocks, bytes]`, in whatever arrangement the device's kernels read."""
        raise NotImplementedError

    def download_blocks(self, allocation: Allocation, format_: BlockFormat, outputs: int, depth: int) -> Array:
        """The rows that were uploaded."""
        raise NotImplementedError

    def held_encoding(self, encoding: Encoding | None) -> Encoding | None:
        """What is left of a tensor's encoding once it is here."""
        return encoding if encoding is not None and self.holds(encoding.format) else None

    def upload_as(
        self, source: Source, encoding: Encoding | None, *, into: Allocation | None = None, counted: bool = True
    ) -> Allocation:
        """In blocks if `encoding` is its own, and as its values if that is None."""
        if encoding is None:
            return self.upload(values_on_host(source), into=into, counted=counted)
        assert isinstance(source, InBlocks)
        return self.upload_blocks(source.fetched().checked_rows(), encoding.format, into=into, counted=counted)

    def resident(self, storage: Storage, dtype: DType, lazily: bool = False) -> Storage:
        """The same values in this memory. From another accelerator they pass through the host."""
        if isinstance(storage, Resident) and storage.memory is self:
            return storage
        waiting, shape = storage.share() if lazily else storage, storage.shape
        encoding = self.held_encoding(storage.encoding)
        resident = ResidentBlocks(self, shape, encoding, waiting) if encoding else Resident(self, dtype, shape, waiting)
        if not lazily:
            resident.allocation()
        return resident

    def constant(self, value: Value) -> Allocation:
        """In blocks if it has a `held_encoding`."""
        storage = value.stored()
        if isinstance(storage, Resident) and storage.memory is self:
            return storage.allocation()
        return self.upload_as(storage, self.held_encoding(storage.encoding), counted=False)


class Resident(Storage):
    """A tensor's values on an accelerator. They may wait on the host until they are first needed there."""

    __slots__ = ("_allocation", "dtype", "waiting")
    memory: AcceleratorMemory

    def __init__(
        self, memory: AcceleratorMemory, dtype: DType, shape: tuple[int, ...], held: Allocation | Storage | None
    ) -> None:
        super().__init__(_NOTHING, exclusive=True)
        self.memory, self.dtype, self.shape = memory, dtype, shape
        self.waiting = held if isinstance(held, Storage) else None
        self._allocation = held if isinstance(held, Allocation) else None

    def allocation(self) -> Allocation:
        if (waiting := self.waiting) is not None:
            self._allocation, self.waiting = self.memory.upload_as(waiting, self.encoding), None
            waiting.drop_pages()
        if self._allocation is None:  # the output of a bound executable, before its first run
            self._allocation = self.memory.upload(np.zeros(self.shape, self.dtype))
        return self._allocation

    def hold(self, allocation: Allocation | None) -> None:
        self._allocation = allocation

    def peek(self) -> Array:
        if (waiting := self.waiting) is not None:
            return waiting.view()
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)
        return self.memory.download(self.allocation(), self.dtype, self.shape)

    def view(self) -> Array:
        return self.peek()

    def read(self) -> Array:
        return self.peek()

    def host_bytes(self) -> HostBytes:
        return HostBytes(np.require(self.peek(), requirements="C"), owned=False)

    def with_shape(self, shape: tuple[int, ...]) -> Resident:
        return self._sharing_with(Resident(self.memory, self.dtype, shape, self.allocation()))

    def _sharing_with(self, other: Resident) -> Resident:
        """Donating either may then no longer overwrite the memory."""
        self.mark_shared()
        other.mark_shared()
        return other

    def part(self, axis: int, span: range) -> Storage:
        on_host = self.waiting or Storage(self.peek())
        return self.memory.resident(on_host.part(axis, span), self.dtype)

    def identity(self) -> object:
        return self._allocation if math.prod(self.shape) else None

    def drop_pages(self) -> None:
        if (waiting := self.waiting) is not None:
            waiting.drop_pages()

    def share(self) -> Storage:
        if self.volatile:
            return Resident(self.memory, self.dtype, self.shape, self.memory.copy(self.allocation()))
        self.mark_shared()
        return self


class ResidentBlocks(Resident, InBlocks):
    """A quantised tensor on an accelerator. A view that moves or drops blocks is made on the host."""

    __slots__ = ()
    encoding: Encoding

    def __init__(
        self, memory: AcceleratorMemory, shape: tuple[int, ...], encoding: Encoding, held: Allocation | Storage
    ) -> None:
        super().__init__(memory, FLOAT32, shape, held)
        self.encoding = encoding

    def fetched(self) -> QuantisedStorage:
        if isinstance(waiting := self.waiting, InBlocks):
            return waiting.fetched()
        depth = self.encoding.depth(self.shape)
        rows = self.memory.download_blocks(self.allocation(), self.format, math.prod(self.shape) // depth, depth)
        return QuantisedStorage(rows, self.shape, self.encoding)

    def peek(self) -> Array:
        return self.fetched().peek()

    def host_bytes(self) -> HostBytes:
        return self.fetched().host_bytes()

    def reshaped(self, shape: tuple[int, ...], encoding: Encoding) -> Storage:
        if isinstance(waiting := self.waiting, InBlocks):
            return self.memory.resident(waiting.reshaped(shape, encoding), self.dtype, lazily=True)
        return self._sharing_with(ResidentBlocks(self.memory, shape, encoding, self.allocation()))

    def permuted(self, order: Sequence[int], encoding: Encoding) -> Storage:
        outputs = [axis for axis in order if axis not in self.encoding.axes and self.shape[axis] != 1]
        if outputs == sorted(outputs):
            return self.reshaped(tuple(self.shape[axis] for axis in order), encoding)
        return self.memory.resident(self.fetched().permuted(order, encoding), self.dtype)

    def part(self, axis: int, span: range) -> Storage:
        return self.memory.resident(self.fetched().part(axis, span), self.dtype)
