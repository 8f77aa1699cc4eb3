"""The memory that tensors hold on an accelerator."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from einloom._ir.value import Value
from einloom._storage.dtypes import Array, DType
from einloom._storage.storage import HostBytes, Memory, Storage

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

    def resident(self, storage: Storage, dtype: DType, lazily: bool = False) -> Storage:
        """The same values in this memory. From another accelerator they pass through the host."""
        if isinstance(storage, Resident) and storage.memory is self:
            return storage
        resident = Resident(self, dtype, storage.shape, storage.share() if lazily else storage)
        if not lazily:
            resident.allocation()
        return resident

    def constant(self, value: Value) -> Allocation:
        storage = value.stored()
        if isinstance(storage, Resident) and storage.memory is self:
            return storage.allocation()
        return self.upload(storage.peek(), counted=False)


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
            self._allocation, self.waiting = self.memory.upload(waiting.peek()), None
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

    def reshaped(self, shape: tuple[int, ...]) -> Resident:
        """Shares the memory, which donating either may then no longer overwrite."""
        other = Resident(self.memory, self.dtype, shape, self.allocation())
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
