"""Four ways to find where a row's largest elements are. All give what `TopIndices` defines."""

from __future__ import annotations

from typing import Any, NamedTuple

from einloom._backends.cpu.kernels.calling import KernelCode, scratch_bytes
from einloom._backends.cpu.kernels.code import BITS, I1, I32, I64, Index, Val, Variable, larger, select, smaller
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.functions import FUNCTIONS
from einloom._backends.cpu.kernels.radix import RadixSort, radix_cycles_and_scratch, suits_radix
from einloom._backends.cpu.target import Target
from einloom._integers import round_up
from einloom._storage.dtypes import FLOAT32, HALVES, INT32, INT64, DType

_MOST_PASSES, _LONGEST_PASS = 32, 4096
_LONGEST_MERGED = 1 << 21  # every thread's scratch is as large as one row needs
_TAKEN = -(2**31)  # below the key of every float32


class StridedRow(NamedTuple):
    first: Pointer
    stride: Index

    def load(self, position: Index, lanes: int = 1) -> Val:
        return self.first.at(position * self.stride).load(lanes, self.stride)


def _suits_passes(dtype: DType, length: Any, count: Any) -> Any:
    """Like `_suits_merging`, it takes numbers or values in code, so that the scratch fits what runs."""
    return dtype in (FLOAT32, *HALVES) and (count <= _MOST_PASSES) & (length <= _LONGEST_PASS)


def _suits_merging(length: Any, count: Any) -> Any:
    return (count * 2 >= length) & (length <= _LONGEST_MERGED)


def cycles_and_scratch(dtype: DType, length: int, count: int, target: Target) -> tuple[int, int]:
    """For one row."""
    if suits_radix(dtype, length, count):
        return radix_cycles_and_scratch(dtype, length)
    if _suits_passes(dtype, length, count):
        lanes = target.lanes(FLOAT32)
        return length + count * (40 + length // lanes), scratch_bytes(INT32, round_up(length, lanes))
    if _suits_merging(length, count):
        return 16 * length * length.bit_length(), scratch_bytes(INT64, *[2 * (length + 1)] * 2)
    return 4 * length + 64 * count * count.bit_length(), 0


class Selector:
    """Make it outside loops, since it takes the scratch memory."""

    def __init__(self, code: KernelCode, length: Index, count: Index) -> None:
        self._code, self._length, self._count = code, length, count
        self._keys, self._positions = code.scratch(INT64, 2 * (length + 1)), code.scratch(INT64, 2 * (length + 1))

    def select_largest(self, row: StridedRow, results: Pointer) -> None:
        code, dtype, length = self._code, row.first.dtype, self._length
        for by_radix in code.branches(suits_radix(dtype, length, self._count)):
            if by_radix:
                RadixSort(code, lambda i: _key(row.load(i)), dtype, length, self._keys.address).order(results)
            else:
                self._by_comparing(row, results)

    def _by_comparing(self, row: StridedRow, results: Pointer) -> None:
        code, length, count = self._code, self._length, self._count
        for in_passes in code.branches(_suits_passes(row.first.dtype, length, count)):
            if in_passes:
                self._in_passes(row, results)
                continue
            for by_merging in code.branches(_suits_merging(length, count)):
                if by_merging:
                    self._by_merging(row, results)
                else:
                    _Heap(code, row, results).select_largest(length, count)

    def _in_passes(self, row: StridedRow, results: Pointer) -> None:
        """One pass of vectors for each result. No branch depends on the data, which suits a router's short rows."""
        code, lanes = self._code, self._code.target.lanes(FLOAT32)
        keys, padded = Pointer(self._keys.address, INT32), (self._length + lanes - 1) // lanes * lanes
        for _ in code.when(padded > 0):
            keys.at(padded - lanes).store(code.constant(_TAKEN, I32, lanes))
        for position, width in code.spans(self._length, [lanes, 1]):
            keys.at(position).store(_key(row.load(position, width)))
        lane_numbers = code.lane_numbers(lanes).convert("trunc", I32)
        for place in code.range(0, self._count):
            best, found_at = Variable(code.constant(_TAKEN, I32, lanes)), Variable(lane_numbers)
            here = Variable(lane_numbers)
            for start in code.range(0, padded, lanes):
                candidates = keys.at(start).load(lanes)
                found_at.set(select(candidates > best.get(), here.get(), found_at.get()))
                best.set(larger(candidates, best.get()))
                here.set(here.get() + lanes)
            is_largest = best.get().equals(best.get().fold(larger))
            winner = select(is_largest, found_at.get(), _LONGEST_PASS).fold(smaller)
            position = winner.convert("sext", I64)
            results.at(place).store(position)
            # A whole vector is stored, since the next pass would have to wait for a narrower store.
            home = keys.at(position & -lanes)
            home.store(select(lane_numbers.equals(winner & (lanes - 1)), _TAKEN, home.load(lanes)))

    def _by_merging(self, row: StridedRow, results: Pointer) -> None:
        """A merge sort of keys with their positions, back and forth between the two halves of the scratch."""
        code, length, keys, positions = self._code, self._length, self._keys, self._positions
        for i in code.range(0, length):
            keys.at(i).store(_key(row.load(i)).resized(I64))
            positions.at(i).store(code.index(i))
        half = length + 1  # merging looks one element past a run that it has used up
        width, filled = Variable(code.index(1)), Variable(code.index(0))
        for _ in code.repeat_while(lambda: width.get() < length):
            source, run = filled.get(), width.get()
            for start, size in code.blocks(0, length, 2 * run):
                self._merge(source + start, smaller(run, size), size, half - source + start)
            width.set(2 * run)
            filled.set(half - source)
        for i in code.range(0, self._count):
            results.at(i).store(positions.at(filled.get() + i).load())

    def _merge(self, start: Val, left_size: Val, size: Index, target: Val) -> None:
        """Two neighbouring runs become one. In a tie the left goes first."""
        keys, positions = self._keys, self._positions
        middle, stop = start + left_size, start + size
        lefts, rights = Variable(start), Variable(middle)
        for i in self._code.range(0, size):
            left, right = lefts.get(), rights.get()
            right_is_larger = keys.at(right).load() > keys.at(left).load()
            # Arithmetic on the choice, where a branch would be mispredicted half of the time.
            from_right = ((right < stop) & (right_is_larger | (left >= middle))).convert("zext", I64)
            chosen = left + (right - left) * from_right
            for array in (keys, positions):
                array.at(target + i).store(array.at(chosen).load())
            lefts.set(left + 1 - from_right)
            rights.set(right + from_right)


def _key(x: Val) -> Val:
    """A signed integer in the same order: the two zeros are equal, and every NaN is largest."""
    if not x.is_float:
        whole: Val = x.resized(I64) ^ -(2**63) if x.is_unsigned else x.resized(I64)
        return whole
    highest = (1 << BITS[x.kind] - 1) - 1
    magnitude = x.bits() & highest
    key: Val = select(x.differs(x), highest, select(x.bits() < 0, -magnitude, magnitude))
    return key


class _Heap:
    """Indices in the result's own memory, with the worst candidate on top. Most of a long row is only compared."""

    def __init__(self, code: KernelCode, row: StridedRow, indices: Pointer) -> None:
        self._code, self._row, self._indices = code, row, indices

    def select_largest(self, length: Index, count: Index) -> None:
        code, indices = self._code, self._indices
        for i in code.range(0, count):
            indices.at(i).store(code.index(i))
        for i in code.range(0, count // 2):
            self._sink(count // 2 - 1 - i, count)
        for i in code.range(count, length):
            for _ in code.when(self._worse(indices.load(), code.index(i))):
                indices.store(code.index(i))
                self._sink(0, count)
        for i in code.range(1, count):
            self._swap(0, count - i)
            self._sink(0, count - i)

    def _worse(self, i: Val, j: Val) -> Val:
        def below(a: Val, b: Val) -> Val:
            result: Val = FUNCTIONS["less"](a, b) | (a.equals(a) & b.differs(b))
            return result

        a, b = self._row.load(i), self._row.load(j)
        result: Val = below(a, b) | (~below(b, a) & (i > j))
        return result

    def _swap(self, i: Index, j: Index) -> None:
        first, second = self._indices.at(i), self._indices.at(j)
        a, b = first.load(), second.load()
        first.store(b)
        second.store(a)

    def _sink(self, start: Index, size: Index) -> None:
        code, indices = self._code, self._indices
        node, sinking = Variable(code.index(start)), Variable(code.constant(1, I1))
        for _ in code.repeat_while(lambda: sinking.get() & (node.get() * 2 + 1 < size)):
            left = node.get() * 2 + 1
            right = select(left + 1 < size, left + 1, left)
            child = select(self._worse(indices.at(right).load(), indices.at(left).load()), right, left)
            sinking.set(self._worse(indices.at(child).load(), indices.at(node.get()).load()))
            for _ in code.when(sinking.get()):
                self._swap(node.get(), child)
            node.set(child)
