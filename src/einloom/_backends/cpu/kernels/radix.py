"""Ordering a whole row by its keys' bytes, from the lowest up. Each pass is stable, and linear in the length.

An entry is a word of the key above a position in the row. Entries go back and forth between the results and scratch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from einloom._backends.cpu.kernels.calling import KernelCode, scratch_bytes
from einloom._backends.cpu.kernels.code import I32, I64, Index, Val, Variable
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, INT32, INT64, UINT64, UNSIGNED, DType

_WORD_BYTES, _DIGITS = 4, 256
_COUNTERS = _WORD_BYTES * _DIGITS
_POSITION = (1 << 32) - 1
_SHORTEST = 64  # for a key of one word; below it the counters cost more than merging
_LONGEST = 1 << 24  # every thread's scratch is as large as one row needs


def _key_bytes(dtype: DType) -> int:
    return dtypes.arithmetic(dtype).itemsize


def suits_radix(dtype: DType, length: Any, count: Any) -> Any:
    """It takes numbers or values in code."""
    return (count >= length) & (length >= _SHORTEST * max(_key_bytes(dtype) // _WORD_BYTES, 1)) & (length <= _LONGEST)


def radix_cycles_and_scratch(dtype: DType, length: int) -> tuple[int, int]:
    return 6 * _key_bytes(dtype) * (length + _DIGITS), scratch_bytes(INT32, _COUNTERS + 2 * length)


class RadixSort:
    """`key_at` gives a signed integer for a position. The largest come first, and of equal ones the earliest."""

    def __init__(
        self, code: KernelCode, key_at: Callable[[Index], Val], dtype: DType, length: Index, scratch: Val
    ) -> None:
        self._code, self._key_at, self._dtype, self._length = code, key_at, dtype, length
        self._counters = Pointer(scratch, INT32)
        self._entries, self._spare = Variable(scratch), Variable(scratch)

    def order(self, results: Pointer) -> None:
        code, size = self._code, _key_bytes(self._dtype)
        self._entries.set(results.address)
        self._spare.set(self._counters.at(_COUNTERS).address)
        for first_byte in range(0, size, _WORD_BYTES):
            self._count_digits(first_byte, min(size, _WORD_BYTES))
            for byte in code.range(0, min(size, _WORD_BYTES)):
                self._distribute(byte)
        for i in code.range(0, self._length):
            results.at(i).store(self._entry(i).load() & _POSITION)

    def _entry(self, i: Index) -> Pointer:
        return Pointer(self._entries.get(), INT64).at(i)

    def _ascending_key(self, position: Index) -> Val:
        """Its low bytes, read as an unsigned number, rise as the key falls."""
        has_no_sign = self._dtype in (BOOL, *UNSIGNED) and self._dtype != UINT64
        key: Val = self._key_at(position).resized(I64) ^ (
            -1 if has_no_sign else (1 << 8 * _key_bytes(self._dtype) - 1) - 1
        )
        return key

    def _count_digits(self, first_byte: int, size: int) -> None:
        """Give the entries this word of their keys, and count how often each of its bytes has each value."""
        code = self._code
        for start in code.range(0, size * _DIGITS, 16):
            self._counters.at(start).store(code.constant(0, I32, 16))
        for i in code.range(0, self._length):
            position = self._entry(i).load() & _POSITION if first_byte else i
            entry = self._ascending_key(position) >> 8 * first_byte << 32 | position
            self._entry(i).store(entry)
            for byte in range(size):
                counter = self._counter(entry, byte)
                counter.store(counter.load() + 1)

    def _counter(self, entry: Val, byte: Index) -> Pointer:
        return self._counters.at(byte * _DIGITS + (entry >> 32 + 8 * byte & _DIGITS - 1))

    def _distribute(self, byte: Index) -> None:
        code, entries, spare = self._code, self._entries.get(), Pointer(self._spare.get(), INT64)
        like_the_first = self._counter(self._entry(0).load(), byte).load().resized(I64)
        for _ in code.when(like_the_first < self._length):
            before = Variable(code.constant(0, I32))
            for digit in code.range(0, _DIGITS):
                counter = self._counters.at(byte * _DIGITS + digit)
                count = counter.load()
                counter.store(before.get())
                before.set(before.get() + count)
            for i in code.range(0, self._length):
                entry = self._entry(i).load()
                counter = self._counter(entry, byte)
                place = counter.load()
                counter.store(place + 1)
                spare.at(place.resized(I64)).store(entry)
            self._entries.set(spare.address)
            self._spare.set(entries)
