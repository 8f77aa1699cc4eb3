"""The samples of attention."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import einloom as el
from einloom import Tensor, nn
from einloom._selftest.samples.pages import paged_attention, write_pages
from einloom._selftest.samples.sample import on, wide


def _over_pages(q: Tensor, keys: Tensor, values: Tensor, *sinks: Tensor, **options: Any) -> Tensor:
    """Two sequences. The pages are made from few numbers, since finite differences visit each."""
    pages, slots = np.array([1, 1, 0]), np.array([0, 1, 0])
    empty = el.zeros((2, 2, 16, 3), q.dtype)
    keys = write_pages(empty.transpose(0, 1, 3, 2), pages, slots, keys, transposed=True)
    values = write_pages(empty, pages, slots, values, transposed=False)
    indices = np.array([[1], [0]]), np.array([0, 0, 1]), slots + 1
    return paged_attention(wide(q), keys, values, *indices, *map(wide, sinks), **options).astype(q.dtype)


def _with_everything(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, sinks: Tensor) -> Tensor:
    return nn.attention(q, k, v, bias, causal=True, kv_length=np.array([2, 6]), window=3, softcap=0.8, sinks=sinks)


def _with_a_score_function(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, table: Tensor, of_keys: Tensor) -> Tensor:
    """It learns something by the query, by the key and through a table, and hides every third distance."""

    def score(s: Tensor, at: Any) -> Tensor:
        back = at.query - at.key
        changed = el.tanh(s * slopes[at.head]) + s * table[el.minimum(back, 2), at.head] + of_keys[at.batch, at.key]
        return el.where(back % 3 == 1, -np.inf, changed)

    return nn.attention(q, k, v, causal=True, kv_length=np.array([2, 6]), softcap=1.5, score=score)


_QKV = (2, 4, 3, 5), (2, 2, 6, 5), (2, 2, 6, 4)
_HOLES = np.arange(18).reshape(3, 6) % 4 > np.array([[0], [5], [1]])

ATTENTION_SAMPLES = {
    "attention": on(nn.attention, *_QKV),
    "causal attention over a cache": on(partial(nn.attention, causal=True, kv_length=np.array([2, 5])), *_QKV),
    "attention with an empty row": on(partial(nn.attention, mask=_HOLES), *_QKV),
    "attention with a bias": on(partial(nn.attention, scale=0.3), *_QKV, (4, 1, 6)),
    "attention in segments": on(partial(nn.attention, segments=np.array([0, 0, 1, 1, 2, 2])), *_QKV),
    "attention over pages": on(_over_pages, (3, 2, 2, 3), (3, 2, 3), (3, 2, 3)),
    "attention in a window": on(partial(nn.attention, window=2), *_QKV),
    "attention with a cap": on(partial(nn.attention, softcap=0.7), *_QKV),
    "attention with sinks": on(lambda q, k, v, sinks: nn.attention(q, k, v, _HOLES, sinks=sinks), *_QKV, (4,)),
    "attention with a window, a cap, a bias and sinks": on(_with_everything, *_QKV, (4, 1, 6), (4,)),
    "attention with a score function": on(_with_a_score_function, *_QKV, (4,), (3, 4), (2, 6)),
    "attention over pages with a window, a cap and sinks": on(
        lambda *a: _over_pages(*a, window=1, softcap=0.7), (3, 2, 2, 3), (3, 2, 3), (3, 2, 3), (2, 2)
    ),
}
