"""The keys and values of the tokens that a batch of sequences has seen so far."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import einloom as el
from einloom import Tensor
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


class KVCache:
    """Storage that grows with need, and the ids whose entries each row holds. Entries past those are never read.

    Storage is rearranged a layer at a time, so that the old and the new never exist whole side by side.
    """

    def __init__(self, shape: CacheShape, rows: int = 1) -> None:
        self.shape = shape
        self.layers: list[LayerCache] = []
        self.tokens: list[list[int]] = [[] for _ in range(rows)]
        self.last_step: object = None  # the stepper's, valid while the storage stays where it is

    @property
    def capacity(self) -> int:
        return int(self.layers[0].keys.sizes["key"]) if self.layers else 0

    def addresses(self) -> list[object]:
        return [address for layer in self.layers for part in layer for address in addresses_of(part)]

    def reserve(self, positions: int) -> None:
        """Make room for this many positions in each row. Doubling keeps the copying linear in the final length."""
        if positions <= self.capacity:
            return
        self.last_step = None
        capacity = min(max(positions, 2 * self.capacity), self.shape.context_length)
        if not self.layers:
            extents = (len(self.tokens), self.shape.kv_heads, capacity, self.shape.dim)
            self.layers = [
                LayerCache(*(el.zeros(extents, self.shape.dtype, names=_AXES) for _ in LayerCache._fields))
                for _ in range(self.shape.layers)
            ]
            return
        for index, layer in enumerate(self.layers):
            self.layers[index] = LayerCache(*(_extend(part, capacity) for part in layer))

    def rewind_to_prefix_of(self, ids: Sequence[int]) -> int:
        """Keep what the only row shares with the start of `ids`, and say how many tokens that is."""
        (held,) = self.tokens
        shared = next((index for index, (a, b) in enumerate(zip(held, ids)) if a != b), min(len(held), len(ids)))
        del held[shared:]
        return shared

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Drop all but these rows, which are given in order."""
        self.tokens, self.last_step = [self.tokens[row] for row in rows], None
        for index, layer in enumerate(self.layers):
            self.layers[index] = LayerCache(*(_select(part, rows) for part in layer))

    def clear(self) -> None:
        self.layers, self.last_step = [], None
        self.tokens = [[] for _ in self.tokens]


def join(caches: Sequence[KVCache]) -> KVCache:
    """One cache with the rows of all, which are used up. A single cache is returned itself."""
    if len(caches) == 1:
        return caches[0]
    joined = KVCache(caches[0].shape)
    joined.tokens = [row for cache in caches for row in cache.tokens]
    capacity = max(cache.capacity for cache in caches)
    for cache in caches:
        cache.last_step = None
    for _ in range(joined.shape.layers):
        keys_and_values = zip(*(cache.layers.pop(0) for cache in caches))
        parts = (_stacked([_extend(row, capacity) for row in rows]) for rows in keys_and_values)
        joined.layers.append(LayerCache(*parts))
    return joined


def _extend(part: Tensor, capacity: int) -> Tensor:
    missing = capacity - part.sizes["key"]
    return piecewise(lambda x: el.pad(x, {"key": (0, missing)}), [part]) if missing else part


def _stacked(rows: Sequence[Tensor]) -> Tensor:
    return piecewise(lambda *xs: el.concat(xs, axis="batch"), rows)


def _select(part: Tensor, rows: Sequence[int]) -> Tensor:
    """Copies each run of consecutive rows as a block, which is several times quicker than a gather."""
    starts = [row for row in rows if row - 1 not in rows]
    stops = [row + 1 for row in rows if row + 1 not in rows]
    return piecewise(lambda x: el.concat([x[{"batch": slice(*run)}] for run in zip(starts, stops)], "batch"), [part])
