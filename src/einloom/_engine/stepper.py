"""The one compiled function behind both prefill and decoding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._backends.device import Prepared
from einloom._engine.kv_cache import CacheShape, KVCache, LayerCache
from einloom._ir.sharding import Sharding
from einloom._tensor.borrowing import adopt, borrowed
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
    logits: Tensor  # the next step overwrites them
    likeliest: list[int]

    @cached_property
    def rows(self) -> NDArray[np.float32]:
        return borrowed(self.logits)


class _Step(NamedTuple):
    """A compiled call that reads `ids` and `start` afresh each time it runs."""

    params: Params
    ids: NDArray[np.int32]
    start: NDArray[np.int32]
    logits: Tensor
    likeliest: Tensor
    call: Prepared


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
            last = cache.last_step
            if isinstance(last, _Step) and last.params is params and last.ids.shape == (len(ids), len(ids[0])):
                last.ids[...], last.start[...] = ids, lengths
                last.call.run()
            else:
                last = self._call(params, cache, np.array(ids, np.int32), np.array(lengths, np.int32))
            for row, new in zip(cache.tokens, ids):
                row.extend(new)
        except BaseException:
            # An interrupted step may have used up the donated storage, and a chat goes on with this cache.
            cache.clear()
            raise
        return Prediction(last.logits, borrowed(last.likeliest).tolist())

    def sample_calls(self, params: Params, tokens: int) -> Iterator[tuple[str, Prepared]]:
        """A prefill and the decoding step after it, each ready to run again."""
        cache, tokens = KVCache(self.cache_shape), min(tokens, self.cache_shape.context_length - 1)
        for name, start, count in ((f"prefill of {tokens}", 0, tokens), (f"decoding after {tokens}", tokens, 1)):
            cache.reserve(tokens + 1)
            yield name, self._call(params, cache, np.ones((1, count), np.int32), np.array([start], np.int32)).call

    def _call(self, params: Params, cache: KVCache, ids: NDArray[np.int32], start: NDArray[np.int32]) -> _Step:
        cache.last_step, before = None, cache.addresses()
        arguments = params, cache.layers, adopt(ids, ("batch", "seq")), adopt(start, ("batch",))
        (logits, likeliest, cache.layers), call = self._step.call(arguments, {})
        assert call is not None
        step = _Step(params, ids, start, logits, likeliest, call)
        # Passing hundreds of weights costs a tenth of a token, so a step that updated the cache in place is kept.
        cache.last_step = step if ids.shape[1] == 1 and cache.addresses() == before else None
        return step
