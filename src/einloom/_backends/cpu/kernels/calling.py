"""How a kernel is called: `kernel(frame, slots, task, tasks, scratch)`.

`frame` is an array of 64-bit words, and argument `i` is `frame[slots[i]]`. A frame starts with the error record.
The kernel does its `task`-th share of its work, and may use its thread's `scratch`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from einloom._backends.cpu.kernels.code import I8, I64, PTR, Code, Index, Val, product, unravel
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.terms import Argument, Ref, Size
from einloom._storage.allocation import ALIGNMENT
from einloom._storage.dtypes import DType

KERNEL_NAME = "kernel"
# The error record: a number for what failed (0 while all is well), the offending value, and the allowed range.
ERROR_WORDS = 4

Resolve: TypeAlias = Callable[[Size], int]


class Demand(NamedTuple):
    """What a kernel needs, once its extents are known."""

    units: int  # pieces of work that tasks can share out
    cost: int  # in cycles, very roughly
    scratch: int = 0  # bytes for each thread
    streams: bool = False  # so each task should be one long run through memory


class KernelCode(Code):
    def __init__(self, target: Target) -> None:
        super().__init__(target, KERNEL_NAME, [PTR, PTR, I64, I64, PTR])
        self._frame, self._slots, self._task, self._tasks, self._scratch = self.parameters
        self._arguments: dict[tuple[Argument, str], Val] = {}
        self._renumbered: Sequence[Argument] | None = None

    @contextmanager
    def inlining(self, arguments: Sequence[Argument]) -> Iterator[None]:
        """For writing all the work of another kernel, which has these of this one's arguments."""
        outer = self._task, self._tasks, self._scratch
        self._renumbered, self._task, self._tasks = arguments, self.index(0), self.index(1)
        yield
        self._renumbered, (self._task, self._tasks, self._scratch) = None, outer

    def _argument(self, argument: Argument, kind: str) -> Val:
        argument = argument if self._renumbered is None else self._renumbered[argument.number]
        if (argument, kind) not in self._arguments:
            # Loaded on entry, where it is available to all of the function.
            lines, self._lines = self._lines, self._entry
            slot = self.load(self.offset(self._slots, I64, argument.number), I64)
            self._arguments[argument, kind] = self.load(self.offset(self._frame, I64, slot), kind)
            self._lines = lines
        return self._arguments[argument, kind]

    def size(self, size: Size) -> Index:
        return size if isinstance(size, int) else self._argument(size, I64)

    def sizes(self, sizes: Iterable[Size]) -> list[Index]:
        return [self.size(size) for size in sizes]

    def pointer(self, ref: Ref) -> Pointer:
        return Pointer(self._argument(ref.base, PTR), ref.dtype).at(self.size(ref.offset))

    def share(self, units: Index) -> tuple[Index, Index]:
        """The range of units that this task does."""
        return self._task * units // self._tasks, (self._task + 1) * units // self._tasks

    def own_units(self, grid: Sequence[Index]) -> Iterator[list[Index]]:
        """Loop over this task's share of the positions in a grid."""
        for unit in self.range(*self.share(product(grid))):
            yield unravel(unit, grid)

    def scratch(self, dtype: DType, elements: Index) -> Pointer:
        """The next part of the scratch memory. Call it outside loops, and count it with `scratch_bytes`."""
        part = Pointer(self._scratch, dtype)
        self._scratch = self.offset(self._scratch, I8, (elements * dtype.itemsize + ALIGNMENT - 1) & -ALIGNMENT)
        return part

    def is_wanted(self) -> Val:
        """False once the run has failed or been interrupted. For tasks that cannot be cut short enough."""
        return self.value(I64, 1, f"load atomic i64, {self._frame} monotonic, align 8").equals(0)

    def fail(self, number: Index, *details: Index) -> None:
        """Fill in the error record, unless another task got there first. No later step runs."""
        exchange = f"cmpxchg {self._frame}, i64 0, {self.index(number)} seq_cst seq_cst"
        outcome = self.value("{ i64, i1 }", 1, exchange)
        for _ in self.when(self.value("i1", 1, f"extractvalue {outcome}, 1")):
            for i, detail in enumerate(details, 1):
                self.store(self.index(detail), self.offset(self._frame, I64, i))


def scratch_bytes(dtype: DType, *parts: int) -> int:
    return sum(elements * dtype.itemsize + ALIGNMENT for elements in parts)
