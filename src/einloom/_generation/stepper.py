"""The one compiled function behind both prefill and decoding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._generation.kv_cache import CacheShape, KVCache, LayerCache
from einloom._ir.sharding import Sharding
from einloom._transforms.jit import Jitted

PREFILL_CHUNK = 512
MAX_ROWS = 32

Params = dict[str, Tensor]


class Network(Protocol):
    """What generation needs of a model."""

    @property
    def cache_shape(self) -> CacheShape: ...

    def next_logits(
        self, params: Params, ids: Tensor, cache: list[LayerCache], start: Tensor
    ) -> tuple[Tensor, list[LayerCache]]:
        """[batch, vocab] logits of what follows `ids[batch, seq]`, placed at `start[batch]`, and the new cache."""


@dataclass(frozen=True)
class Prediction:
    logits: Tensor
    likeliest: list[int]


class Stepper:
    """Holds no weights and no state of a sequence, so threads and models of one architecture can share it."""

    def __init__(self, network: Network, sharding: Sharding | None = None) -> None:
        def step(
            params: Params, cache: list[LayerCache], ids: Tensor, start: Tensor
        ) -> tuple[Tensor, Tensor, list[LayerCache]]:
            logits, cache = network.next_logits(params, ids, cache, start)
            return logits, el.argmax(logits, axis="vocab"), cache

        self.cache_shape = network.cache_shape
        bounds = {"batch": MAX_ROWS, "seq": PREFILL_CHUNK, "key": self.cache_shape.context_length}
        self._step = Jitted(step, donated=(1,), bounds=bounds, sharding=sharding)

    def prefill(self, params: Params, cache: KVCache, ids: Sequence[int], spare: int) -> Prediction:
        """Bring a one-row cache to hold `ids`, with room for `spare` more, reusing what it shares with them."""
        # The last token always runs, because the cache does not keep logits.
        reused = cache.rewind_to_prefix_of(ids[:-1])
        for start in range(reused, len(ids), PREFILL_CHUNK):
            prediction = self.feed(params, cache, [ids[start : start + PREFILL_CHUNK]], room=len(ids) + spare)
        return prediction

    def feed(self, params: Params, cache: KVCache, ids: Sequence[Sequence[int]], room: int = 0) -> Prediction:
        """Append equally many ids to each row of the cache."""
        lengths = [len(row) for row in cache.tokens]
        try:
            cache.reserve(max(room, max(lengths) + len(ids[0])))
            logits, likeliest, cache.layers = self._step(
                params,
                cache.layers,
                el.tensor(np.array(ids, np.int32), names=("batch", "seq")),
                el.tensor(np.array(lengths, np.int32), names=("batch",)),
            )
            for row, new in zip(cache.tokens, ids):
                row.extend(new)
        except BaseException:
            # An interrupted step may have used up the donated storage, and a chat goes on with this cache.
            cache.clear()
            raise
        return Prediction(logits, likeliest.numpy().tolist())
