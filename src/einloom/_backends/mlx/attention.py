"""Attention through mx.fast, over whole keys and over pages. MLX itself falls back for heads that no kernel fits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from einloom._backends.mlx.arrays import Lazy, number
from einloom._integers import ceil_div
from einloom._ops.attention import Attention
from einloom._ops.paged import PAGE, PagedAttention, PagedOperands
from einloom._storage.dtypes import FLOAT32

# Metal's kernels multiply biases and sinks by log2(e), which overflows near finfo.min and so makes NaN of the row.
# A number of this size is safe from that, and still absorbs any score that is added to it.
_ABSORBING = 1e30


def attention(primitive: Attention, operands: Sequence[Lazy]) -> Lazy:
    """Queries, keys and values have their full shapes. The rest may have 1 along axes where they do not vary."""
    q, k, v, limit, start, _, bias, segments, *_ = primitive.unpack(operands)
    shared, groups, keys = k.shape[:-2], q.shape[k.ndim - 2 : -2], mx.arange(k.shape[-2])
    # An unfilled cache may hold anything, and a weight of zero would not cancel NaN.
    rows, per_entry = tuple(range(len(shared), limit.ndim)), (..., None, None)
    in_reach, mask = keys[:, None] < limit.max(axis=rows)[per_entry], keys < limit[..., None]
    if start is not None:
        in_reach = in_reach & (keys[:, None] >= start.min(axis=rows)[per_entry])
        mask = mask & (keys >= start[..., None])
    k, v = (mx.where(in_reach, x.astype(mx.float32), 0) for x in (k, v))
    if segments is not None:
        of_keys = mx.expand_dims(segments.of_keys, tuple(range(len(shared), q.ndim - 1)))
        mask = mask & (segments.of_queries[..., None] == of_keys)
    never = number(-math.inf, FLOAT32)
    if bias is not None and bias.dtype == mx.bool_:
        mask = mask & bias
    elif bias is not None:
        mask = _without_overflow(mx.where(mask, bias.astype(mx.float32), never))
    sees_any = (mask if mask.dtype == mx.bool_ else mask != never).any(axis=-1, keepdims=True)

    def as_four_axes(x: Lazy, heads: Sequence[int], rows: int) -> Lazy:
        whole = mx.broadcast_to(x, (*shared, *heads, rows, x.shape[-1]))
        return whole.reshape(math.prod(shared), math.prod(heads), rows, x.shape[-1])

    own = mask.shape[len(shared) : -2]
    mask = as_four_axes(mask, groups if math.prod(own) > 1 else own, q.shape[-2])
    k, v = (as_four_axes(x, (), x.shape[-2]) for x in (k, v))
    result = mx.fast.scaled_dot_product_attention(
        as_four_axes(q, groups, q.shape[-2]), k, v, scale=primitive.scoring.scale, mask=mask
    )
    return mx.where(sees_any, result.reshape(*q.shape[:-1], v.shape[-1]), 0)


def _without_overflow(bias: Lazy) -> Lazy:
    """A bias with the same softmax. If a row's largest absorbs the scores, the keys that have it share the weight.

    They get a power of two, whose product with log2(e) is exact, so it makes no difference whether Metal rounds it.
    """
    peak = bias.max(axis=-1, keepdims=True)
    absorbs = mx.isfinite(peak) & (mx.abs(peak) > number(_ABSORBING, FLOAT32))
    level = mx.where(bias == peak, number(-(2.0**100), FLOAT32), number(-math.inf, FLOAT32))
    return mx.where(absorbs, level, bias)


class _Tiles(NamedTuple):
    """The tokens of a step in rows of one length, each from one sequence."""

    tokens: Lazy  # [tile, row]. A row that is left over repeats its tile's first token
    places: Lazy  # [token], counted through all tiles


def _tiles(owners: Lazy, sequences: int) -> _Tiles:
    """A tile has as many rows as the average sequence, so however they differ, few more than half are left over."""
    (count,) = owners.shape
    numbers, rows = mx.arange(count), ceil_div(count, sequences)
    if rows == 1 or sequences == 1:
        return _Tiles(numbers.reshape(-1, rows), numbers)
    belongs = (owners == mx.arange(sequences)[:, None]).astype(mx.int32)
    tiles_of_sequence = (belongs.sum(axis=1) + (rows - 1)) // rows
    first_tile = mx.cumsum(tiles_of_sequence, inclusive=False)
    predecessors = (mx.cumsum(belongs, axis=1, inclusive=False) * belongs).sum(axis=0)
    places = first_tile[owners] * rows + predecessors
    most_tiles = (count + sequences * (rows - 1)) // rows
    tokens = mx.put_along_axis(mx.full(most_tiles * rows, -1), places, numbers, 0).reshape(most_tiles, rows)
    return _Tiles(mx.where(tokens < 0, mx.maximum(tokens[:, :1], 0), tokens), places)


def paged_attention(primitive: PagedAttention, operands: Sequence[Lazy]) -> Lazy:
    """Each tile gathers the pages of its own sequence, and is an entry of the kernel's batch."""
    q, keys, values, tables, owners, limits, sinks = PagedOperands(*operands)
    (_, heads, group, dim), (sequences, width) = q.shape, tables.shape
    # An index that failed its check is reported only after the whole program has run.
    owners = mx.clip(owners.astype(mx.int32), 0, sequences - 1)
    tokens, places = _tiles(owners, sequences)
    tiles, rows = tokens.shape
    stops = limits.astype(mx.int32)[tokens]
    window = min(primitive.window or width * PAGE, width * PAGE)
    starts = mx.maximum(stops - window, 0)

    # A single token needs only the pages that its window can touch.
    reached = min(ceil_div(window - 1, PAGE) + 1, width) if rows == 1 else width
    columns = mx.minimum(starts[:, :1] // PAGE, width - reached) + mx.arange(reached)
    pages = mx.clip(tables[owners[tokens[:, :1]], columns].astype(mx.int32), 0, len(keys) - 1)
    positions = (columns[..., None] * PAGE + mx.arange(PAGE)).reshape(tiles, 1, 1, -1)
    mask = (starts[:, None, :, None] <= positions) & (positions < stops[:, None, :, None])

    # Slots that no token sees may hold NaN, which a weight of zero would not cancel.
    is_seen = mask.any(axis=2)[..., None]
    by_head = pages[:, None], mx.arange(heads)[:, None]
    k, v = (
        mx.where(is_seen, found.reshape(tiles, heads, -1, dim).astype(mx.float32), 0)
        for found in (keys[by_head].swapaxes(-1, -2), values[by_head])
    )
    queries = q[tokens].reshape(tiles, rows, heads * group, dim).swapaxes(1, 2)
    if sinks is not None:
        bound = number(_ABSORBING, FLOAT32)
        sinks = mx.clip(sinks, -bound, bound).reshape(-1)
    if primitive.softcap is None:
        result = mx.fast.scaled_dot_product_attention(queries, k, v, scale=primitive.scale, mask=mask, sinks=sinks)
    else:
        result = _with_soft_cap(queries, k, v, mask, sinks, primitive.scale, primitive.softcap)
    result = mx.where(mask.any(axis=-1, keepdims=True), result, 0)
    return result.swapaxes(1, 2).reshape(tiles * rows, heads, group, dim)[places]


def _with_soft_cap(q: Lazy, k: Lazy, v: Lazy, mask: Lazy, sinks: Lazy | None, scale: float, cap: float) -> Lazy:
    """What mx.fast would give if it had one. This stores the scores."""
    (tiles, heads, rows, dim), (_, shared, keys, _) = q.shape, k.shape
    products = (q.reshape(tiles, shared, -1, dim) @ k.swapaxes(-1, -2)).reshape(tiles, heads, rows, keys)
    limit = number(cap, FLOAT32)
    scores = mx.where(mask, mx.tanh(products * number(scale, FLOAT32) / limit) * limit, number(-math.inf, FLOAT32))
    if sinks is not None:
        scores = mx.concatenate([scores, mx.broadcast_to(sinks[:, None, None], (tiles, heads, rows, 1))], axis=-1)
    weights = mx.softmax(scores, axis=-1)[..., :keys]
    return (weights.reshape(tiles, shared, -1, keys) @ v).reshape(q.shape)
