"""What a back end for an accelerator supplies, and the memory that tensors hold on it."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from einloom._backends import dlpack
from einloom._errors import Error
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph, Operation, Value
from einloom._ir.primitive import Primitive
from einloom._storage.dtypes import Array, DType
from einloom._storage.storage import Block, Storage

if TYPE_CHECKING:
    from einloom._backends.accelerator_program import DeviceProgram

_EAGER_PROGRAMS = 512
_NOTHING = np.empty(0)


class Allocation:
    """Memory on a device, which is freed when its last holder goes. An empty one has no handle."""

    __slots__ = ("device", "handle", "nbytes")

    def __init__(self, device: Device, handle: Any, nbytes: int, counted: bool = True) -> None:
        """A program's own constants and working memory are not `counted` among the tensors' buffers."""
        self.device, self.handle, self.nbytes = device, handle, nbytes
        if counted and handle is not None:
            device.live[id(self)] = nbytes

    def free(self) -> None:
        handle, self.handle = self.handle, None
        if handle is not None:
            self.device.live.pop(id(self), None)
            self.device.release(handle)

    __del__ = free


class Outcome(NamedTuple):
    outputs: list[Allocation]
    failure: Error | None  # an index was out of range, and the outputs are meaningless


# Takes the inputs, and the positions of those that it may use up. A later run may overwrite an earlier one's outputs.
Runner = Callable[[Sequence[Allocation], Collection[int]], Outcome]


class Executable(Protocol):
    def runner(self, extents: tuple[int, ...]) -> Runner: ...

    def arena_bytes(self, extents: tuple[int, ...]) -> int: ...


class Device(ABC):
    name: str
    lacking: frozenset[DType] = frozenset()  # dtypes that it holds, but cannot compute in

    def __init__(self) -> None:
        self.live: dict[int, int] = {}  # the bytes of each buffer
        self.warned: set[DType] = set()
        self.eager_program: Callable[..., DeviceProgram] = lru_cache(_EAGER_PROGRAMS)(self._eager_program)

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

    @abstractmethod
    def simplify(self, graph: Graph) -> Graph:
        """Expand the composites that the back end has no kernel for."""

    @abstractmethod
    def runs(self, operation: Operation) -> bool:
        """False leaves a loop to Python, and any other operation to the host."""

    @abstractmethod
    def compile(self, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int], once: bool) -> Executable:
        """For a simplified graph. `once` says that other shapes are likelier to follow than the same again."""

    @abstractmethod
    def take_in(self, producer: Any) -> Resident:
        """A copy of another library's array on this device, through DLPack."""

    def constant(self, value: Value) -> Allocation:
        storage = value.stored()
        if isinstance(storage, Resident) and storage.device is self:
            return storage.allocation()
        return self.upload(storage.peek(), counted=False)

    def export(self, storage: Resident, **options: Any) -> Any:
        """A DLPack capsule for the memory itself, or None to hand over a copy on the host."""
        return None

    @property
    def dlpack_device(self) -> tuple[int, int]:
        return dlpack.HOST, 0

    def run_eagerly(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        from einloom._backends.accelerator import run_eagerly

        return run_eagerly(self, primitive, operands)

    def _eager_program(self, *key: Any) -> DeviceProgram:
        from einloom._backends.accelerator import eager_program

        return eager_program(self, *key)


class Resident(Storage):
    """A tensor's values on a device. They may wait on the host until they are first needed there."""

    __slots__ = ("_allocation", "dtype", "waiting")
    device: Device

    def __init__(self, device: Device, dtype: DType, shape: tuple[int, ...], held: Allocation | Storage | None) -> None:
        super().__init__(_NOTHING, exclusive=True)
        self.device, self.dtype, self.shape = device, dtype, shape
        self.waiting = held if isinstance(held, Storage) else None
        self._allocation = held if isinstance(held, Allocation) else None

    def allocation(self) -> Allocation:
        if (waiting := self.waiting) is not None:
            self._allocation, self.waiting = self.device.upload(waiting.peek()), None
            waiting.drop_pages()
        if self._allocation is None:  # the output of a bound executable, before its first run
            self._allocation = self.device.upload(np.zeros(self.shape, self.dtype))
        return self._allocation

    def hold(self, allocation: Allocation | None) -> None:
        self._allocation = allocation

    def peek(self) -> Array:
        if (waiting := self.waiting) is not None:
            return waiting.view()
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)
        return self.device.download(self.allocation(), self.dtype, self.shape)

    def view(self) -> Array:
        return self.peek()

    def read(self) -> Array:
        return self.peek()

    def block(self) -> Block:
        return Block(np.require(self.peek(), requirements="C"), owned=False)

    def reshaped(self, shape: tuple[int, ...]) -> Resident:
        """Shares the memory, which donating either may then no longer overwrite."""
        other = Resident(self.device, self.dtype, shape, self.allocation())
        self.exclusive = other.exclusive = False
        return other

    def part(self, axis: int, span: range) -> Storage:
        return moved((self.waiting or Storage(self.peek())).part(axis, span), self.dtype, self.device)

    def place(self) -> object:
        return self._allocation if math.prod(self.shape) else None

    def drop_pages(self) -> None:
        if (waiting := self.waiting) is not None:
            waiting.drop_pages()

    def share(self) -> Storage:
        if self.volatile:
            return Resident(self.device, self.dtype, self.shape, self.device.copy(self.allocation()))
        self.exclusive = False
        return self


def moved(storage: Storage, dtype: DType, device: Device | None, lazily: bool = False) -> Storage:
    """The same values on a device, or with None on the host. Between two devices they pass through the host."""
    if device is None:
        return storage if storage.device is None else Storage(storage.read())
    if isinstance(storage, Resident) and storage.device is device:
        return storage
    resident = Resident(device, dtype, storage.shape, storage.share() if lazily else storage)
    if not lazily:
        resident.allocation()
    return resident


def allows_tf32() -> bool:
    """Whether float32 products may round their operands to TF32's 11 bits."""
    return os.environ.get("EINLOOM_TF32") == "1"
