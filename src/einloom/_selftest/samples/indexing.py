"""The samples of indexing functions."""

from __future__ import annotations

import einloom as el
from einloom import Tensor
from einloom._selftest.samples.sample import on


def _repeating(x: Tensor) -> Tensor:
    """Integers that depend on the data, and so on the row under vmap. Each appears twice."""
    return el.top_k(x, x.shape[-1])[1] // 2


def _several_arrays(x: Tensor, y: Tensor) -> Tensor:
    places = _repeating(y)
    return x.at[places % 2, 1:, places].add(y[:, None])[[[1], [0]], :, places]


def _extremes(x: Tensor, y: Tensor) -> Tensor:
    places = _repeating(y[:, 0])
    return x.at[places].max(y) + x.at[places].min(y) + x.at[places, 1].multiply(1.5)


INDEXING_SAMPLES = {
    "set at repeated places": on(lambda x, y: x.at[:, _repeating(y[0, :, 0])].set(y), (2, 3, 2), (2, 5, 2)),
    "set slices": on(lambda x, y: x.at[::-1, :, 1::2].set(y).at[1, 0].add(y[0, 0, 1]), (2, 3, 4), (2, 1, 2)),
    "extremes at repeated places": on(_extremes, (3, 2), (6, 2)),
    "several index arrays": on(_several_arrays, (2, 3, 4), (6,)),
}
