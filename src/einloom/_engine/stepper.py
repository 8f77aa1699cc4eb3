"""The one compiled function behind both prefill and decoding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._backends.device import Prepared
from einloom._engine.kv_cache import CacheShape, KVCache, LayerCache, ReadyCall
from einloom._ir.sharding import Sharding
from einloom._tensor.borrowing import adopt, borrowed
from einloom._transforms.jit import Jitted

PREFILL_CHUNK = 512
MAX_ROWS = 32
NO_TOKEN = 2**31 - 1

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
    likeliest: list[int]  # NO_TOKEN for a row whose largest logit is not finite

    @cached_property
    def rows(self) -> NDArray[np.float32]:
        return borrowed(self.logits)


def _likeliest(logits: Tensor) -> Tensor:
    """An argmax that checks the logits in the same two passes. One NaN makes the maximum NaN, which nothing equals."""
    peak = logits.max("vocab")
    wanted = el.where(el.isfinite(peak), peak, np.nan)
    ids = el.arange(logits.sizes["vocab"], names=("vocab",))
    return el.where(logits == wanted, ids, NO_TOKEN).min("vocab")


class Stepper:
    """Holds no weights and no state of a sequence, so threads and models of one architecture can share it."""

    def __init__(self, network: Network, sharding: Sharding | None = None) -> None:
        def step(
            params: Params, cache: list[LayerCache], ids: Tensor, start: Tensor
        ) -> tuple[Tensor, Tensor, list[LayerCache]]:
            logits, cache = network.next_logits(params, ids, cache, start)
            return logits, _likeliest(logits), cache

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
        count = len(ids[0])
        try:
            cache.reserve(max(room, max(lengths) + count))
            call = cache.ready_call
            if call is not None and call.params is params and call.ids.shape == (len(ids), count):
                call.ids[...], call.start[...] = ids, lengths
                call.prepared.run()
            else:
                call = self._call(params, cache, np.array(ids, np.int32), np.array(lengths, np.int32))
            for row, new in zip(cache.tokens, ids):
                row.extend(new)
        except BaseException:
            # An interrupted step may have used up the donated storage, and a chat goes on with this cache.
            cache.clear()
            raise
        return Prediction(call.logits, borrowed(call.likeliest).tolist())

    def sample_calls(self, params: Params, tokens: int) -> Iterator[tuple[str, Prepared]]:
        """A prefill and the decoding step after it, each ready to run again."""
        tokens = min(tokens, self.cache_shape.context_length - 1)
        cache = KVCache(self.cache_shape)
        cache.reserve(tokens + 1)

        def prepared(start: int, count: int) -> Prepared:
            return self._call(params, cache, np.ones((1, count), np.int32), np.array([start], np.int32)).prepared

        yield f"prefill of {tokens}", prepared(0, tokens)
        yield f"decoding after {tokens}", prepared(tokens, 1)

    def _call(self, params: Params, cache: KVCache, ids: NDArray[np.int32], start: NDArray[np.int32]) -> ReadyCall:
        cache.ready_call = None
        addresses = cache.addresses()
        arguments = params, cache.layers, adopt(ids, ("batch", "seq")), adopt(start, ("batch",))
        (logits, likeliest, cache.layers), prepared = self._step.call(arguments, {})
        assert prepared is not None
        call = ReadyCall(params, ids, start, logits, likeliest, prepared)
        # Passing hundreds of weights costs a tenth of a token, so a step that updated the cache in place is kept.
        is_decoding = ids.shape[1] == 1
        if is_decoding and cache.addresses() == addresses:
            cache.ready_call = call
        return call
