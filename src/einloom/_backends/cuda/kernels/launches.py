"""What a step comes to on a GPU, once its extents are known."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from einloom._backends.cuda.kernels.source import CudaModule
from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.steps import StepArgument
from einloom._compiler.lowering.terms import Argument, Ref, Size
from einloom._integers import ceil_div, round_up
from einloom._ir.extents import Binding, evaluate
from einloom._ops.elementwise import CheckIndex
from einloom._ops.mpi import ShardFunction
from einloom._storage.dtypes import DType

THREADS = 256
ALIGNMENT = 256
WARP = 32
_ELEMENTS_PER_THREAD = 4
_MOST_BLOCKS = 1 << 20  # kernels stride over the rest


class Launch(NamedTuple):
    module: CudaModule
    blocks: int
    threads: int


class GemmOperand(NamedTuple):
    """A matrix as cuBLAS sees it, column by column. Offsets count elements from the start of `base`."""

    base: Argument
    dtype: DType
    transposed: bool
    leading: int
    offset: int
    stride: int  # between entries of the batch
    offsets: Sequence[int] | None  # of each entry, where they are not evenly spaced


class Gemm(NamedTuple):
    """`c = a @ b`, of `[m, k]` and `[k, n]`, for each entry of a batch."""

    m: int
    n: int
    k: int
    entries: int
    a: GemmOperand
    b: GemmOperand
    c: GemmOperand


class Scratch(NamedTuple):
    """Memory that lasts for one step."""

    start: int
    nbytes: int


class CollectiveCall(NamedTuple):
    """A collective between shards, of `elements` contiguous elements from each."""

    function: ShardFunction
    communicator: int  # MPI's handle for the ranks
    elements: int
    source: Ref
    target: Ref


Work: TypeAlias = Launch | Gemm | CollectiveCall


def aligned(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


def launch(module: CudaModule, blocks: int, threads: int = THREADS) -> list[Work]:
    return [Launch(module, min(blocks, _MOST_BLOCKS), threads)] if blocks else []


def for_threads(module: CudaModule, count: int) -> list[Work]:
    return launch(module, ceil_div(count, THREADS), min(THREADS, round_up(count, WARP)))


def team_size(length: int) -> int:
    """Threads that share a row: whole warps, each thread with a few elements."""
    return min(THREADS, WARP * ceil_div(length, WARP * _ELEMENTS_PER_THREAD))


class Frame:
    """A step's arguments with their values, to which its launches may add scratch memory and numbers."""

    def __init__(self, arguments: Sequence[StepArgument], binding: Binding, general: bool) -> None:
        self.general, self._binding, self.scratch_bytes = general, binding, 0
        self._scratch_in_use = 0
        self.arguments: list[Buffer | CheckIndex | Scratch | int] = [
            item if isinstance(item, Buffer | CheckIndex) else evaluate(item, binding) for item in arguments
        ]

    def size(self, size: Size) -> int:
        value = size if isinstance(size, int) else self.arguments[size.number]
        assert isinstance(value, int)
        return value

    def sizes(self, sizes: Iterable[Size]) -> list[int]:
        return list(map(self.size, sizes))

    def count(self, sizes: Iterable[Size]) -> int:
        return math.prod(self.sizes(sizes))

    def nbytes(self, base: Argument) -> int:
        memory = self.arguments[base.number]
        assert isinstance(memory, Buffer | Scratch)
        return evaluate(memory.nbytes, self._binding)

    def scratch(self, dtype: DType, shape: Sequence[int]) -> Ref:
        """Row-major. Its strides are arguments, since they may follow from a dynamic extent."""
        memory = Scratch(self._scratch_in_use, math.prod(shape) * dtype.itemsize)
        self._scratch_in_use += aligned(memory.nbytes)
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_in_use)
        strides = [self._add(math.prod(shape[axis + 1 :])) for axis in range(len(shape) - 1)]
        return Ref(self._add(memory), 0, dtype, (*strides, 1))

    @contextmanager
    def passing_scratch(self) -> Iterator[None]:
        """What is taken within is free again for later launches."""
        before = self._scratch_in_use
        yield
        self._scratch_in_use = before

    def number(self, value: int) -> Size:
        """As an argument, so that launches which differ only in it share their code."""
        return self._add(value)

    def _add(self, value: Scratch | int) -> Argument:
        self.arguments.append(value)
        return Argument(len(self.arguments) - 1)
