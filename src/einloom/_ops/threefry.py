"""Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).

A key, a counter and a result each hold their two 32-bit words in one int64, the first word lowest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from einloom._storage.dtypes import Array

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def rounds(key: tuple[Any, Any], counter: tuple[Any, Any], rotate: Callable[[Any, int], Any]) -> tuple[Any, Any]:
    """The cipher on any kind of wrapping 32-bit word, so that the reference and the kernels share it."""
    schedule = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    a, b = counter[0] + schedule[0], counter[1] + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = rotate(b, bits) ^ a
        a, b = a + schedule[group % 3], b + schedule[(group + 1) % 3] + group
    return a, b


def threefry(key: Array, counter: Array) -> Array:
    def words(x: Array) -> tuple[Array, Array]:
        return x.astype(np.uint32), (x >> 32).astype(np.uint32)

    low, high = rounds(words(key), words(counter), lambda x, bits: (x << bits) | (x >> (32 - bits)))
    return np.asarray(low.astype(np.int64) | (high.astype(np.int64) << 32))
