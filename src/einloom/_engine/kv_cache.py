"""The keys and values of the tokens that a batch of sequences has seen so far."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._backends.device import Prepared
from einloom._transforms.pieces import addresses_of, piecewise

_AXES = ("batch", "kv_heads", "key", "dim")


class LayerCache(NamedTuple):
    """One layer's keys and values, each [batch, kv_heads, key, dim]."""

    keys: Tensor
    values: Tensor

    def write(self, keys: Tensor, values: Tensor, start: Tensor) -> LayerCache:
        """Store new entries from `start[batch]` on. This happens in place when the cache is donated."""
        return LayerCache(
            el.dynamic_update(self.keys, keys.transpose(*_AXES).astype(self.keys.dtype), start, "key"),
            el.dynamic_update(self.values, values.transpose(*_AXES).astype(self.values.dtype), start, "key"),
        )


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    dim: int
    context_length: int
    dtype: str


class ReadyCall(NamedTuple):
    """A compiled call, bound to a cache's storage, that reads `ids` and `start` afresh each time it runs."""

    params: Mapping[str, Tensor]
    ids: NDArray[np.int32]
    start: NDArray[np.int32]
    logits: Tensor
    likeliest: Tensor
    prepared: Prepared


class KVCache:
    """Storage that grows with need, and the ids whose entries each row holds. Entries past those are never read.

    Storage is rearranged a layer at a time, so that the old and the new never exist whole side by side.
    """

    def __init__(self, shape: CacheShape, rows: int = 1) -> None:
        self.shape = shape
        self.layers: list[LayerCache] = []
        self.tokens: list[list[int]] = [[] for _ in range(rows)]
        self.ready_call: ReadyCall | None = None  # valid while the storage stays where it is

    @property
    def capacity(self) -> int:
        return int(self.layers[0].keys.sizes["key"]) if self.layers else 0

    def addresses(self) -> list[object]:
        return [address for layer in self.layers for part in layer for address in addresses_of(part)]

    def reserve(self, positions: int) -> None:
        """Make room for this many positions in each row. Doubling keeps the copying linear in the final length."""
        if positions <= self.capacity:
            return
        self.ready_call = None
        capacity = min(max(positions, 2 * self.capacity), self.shape.context_length)
        if not self.layers:
            self.layers = [LayerCache(self._zeros(capacity), self._zeros(capacity)) for _ in range(self.shape.layers)]
            return
        for index, (keys, values) in enumerate(self.layers):
            self.layers[index] = LayerCache(_extend(keys, capacity), _extend(values, capacity))

    def _zeros(self, capacity: int) -> Tensor:
        extents = (len(self.tokens), self.shape.kv_heads, capacity, self.shape.dim)
        return el.zeros(extents, self.shape.dtype, names=_AXES)

    def rewind_to_prefix_of(self, ids: Sequence[int]) -> int:
        """Keep what the only row shares with the start of `ids`, and say how many tokens that is."""
        (held,) = self.tokens
        shared = _common_prefix_length(held, ids)
        del held[shared:]
        return shared

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Drop all but these rows, which are given in order."""
        self.tokens = [self.tokens[row] for row in rows]
        self.ready_call = None
        for index, (keys, values) in enumerate(self.layers):
            self.layers[index] = LayerCache(_select(keys, rows), _select(values, rows))

    def clear(self) -> None:
        self.layers, self.ready_call = [], None
        self.tokens = [[] for _ in self.tokens]


def join(caches: Sequence[KVCache]) -> KVCache:
    """One cache with the rows of all, which are used up. A single cache is returned itself."""
    if len(caches) == 1:
        return caches[0]
    joined = KVCache(caches[0].shape)
    joined.tokens = [row for cache in caches for row in cache.tokens]
    capacity = max(cache.capacity for cache in caches)
    for cache in caches:
        cache.ready_call = None
    for _ in range(joined.shape.layers):
        layers = [cache.layers.pop(0) for cache in caches]
        keys = _stacked([_extend(layer.keys, capacity) for layer in layers])
        values = _stacked([_extend(layer.values, capacity) for layer in layers])
        joined.layers.append(LayerCache(keys, values))
    return joined


def _common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    for index, (first, second) in enumerate(zip(a, b)):
        if first != second:
            return index
    return min(len(a), len(b))


def _extend(part: Tensor, capacity: int) -> Tensor:
    missing = capacity - part.sizes["key"]
    return piecewise(lambda x: el.pad(x, {"key": (0, missing)}), [part]) if missing else part


def _stacked(rows: Sequence[Tensor]) -> Tensor:
    return piecewise(lambda *xs: el.concat(xs, axis="batch"), rows)


def _select(part: Tensor, rows: Sequence[int]) -> Tensor:
    """Copies each run of consecutive rows as a block, which is several times quicker than a gather."""
    starts = [row for row in rows if row - 1 not in rows]
    stops = [row + 1 for row in rows if row + 1 not in rows]
    runs = [slice(start, stop) for start, stop in zip(starts, stops)]
    return piecewise(lambda x: el.concat([x[{"batch": run}] for run in runs], "batch"), [part])
