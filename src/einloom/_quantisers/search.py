"""The search for a K-quant block's numbers, as an einloom function.

A block's two float16 factors follow from its widest group. Each group's own scale and minimum are then small integers,
so we try those near the obvious choice, just as they will be stored, and keep the pair with the least error. llama.cpp
fits real numbers and rounds them afterwards, which gives away part of what its search gained.

Every tensor here has the axes `[tile, group, trial, weight, lane]`, some of them of extent 1. Each lane of a tile is
another block, so vectors run across blocks and no block's result depends on its neighbours.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from einloom._storage.block_table import BlockFormat, Field
from einloom._storage.dtypes import FLOAT16, FLOAT32, INT32, Array
from einloom._tensor.arithmetic import clip, floor, maximum, minimum, sqrt, where
from einloom._tensor.tensor import Tensor, tensor

_GROUP, _TRIAL, _WEIGHT = 1, 2, 3
_FLOAT16_PRECISION, _LEAST_FLOAT16 = 2.0**-11, 2.0**-24


class _Reach(NamedTuple):
    """What is tried for each group, in steps from the numbers that just cover its weights."""

    scales: range
    minimums: range
    headroom: int  # steps that the block's factors leave above its widest group, so that it too has a choice


_REACH = {
    "q4_k": _Reach(scales=range(-5, 4), minimums=range(-3, 4), headroom=2),
    "q5_k": _Reach(scales=range(-2, 6), minimums=range(-2, 3), headroom=4),
    "q6_k": _Reach(scales=range(-3, 17), minimums=range(1), headroom=12),
}
SEARCHED = tuple(_REACH)


class BlockNumbers(NamedTuple):
    """What `block_rows.pack` takes. All are float32 but the codes."""

    codes: Tensor
    scale: Tensor
    minimum: Tensor | None
    group_scales: Tensor
    group_minimums: Tensor | None


def search(weights: Tensor, format_: BlockFormat) -> BlockNumbers:
    """A block that is not finite, or too large for float16 factors, gets a factor that is not finite."""
    if format_.group_minimums is None:
        return _search_around_zero(weights, format_)
    return _search_with_minimums(weights, format_)


def _search_with_minimums(weights: Tensor, format_: BlockFormat) -> BlockNumbers:
    """For `weight = scale * group scale * code - minimum * group minimum`."""
    reach, (_, top_code), (_, top_step) = _REACH[format_.name], _limits(format_.codes), _limits(format_.group_scales)
    low = minimum(weights.min(_WEIGHT, keepdims=True), 0)  # since a minimum can only be subtracted
    high = weights.max(_WEIGHT, keepdims=True)
    spacing = (high - low) / top_code
    block_scale = _float16_above(spacing.max(_GROUP, keepdims=True) / (top_step - reach.headroom))
    deepest = maximum(abs(low), spacing / 2)  # even weights that are all positive get a choice of offsets
    block_minimum = _float16_above(deepest.max(_GROUP, keepdims=True) / (top_step - reach.headroom))
    scale_steps, minimum_steps = map(_along_trials, np.meshgrid(reach.scales, reach.minimums))
    scales = clip(_nearest(spacing * _inverse(block_scale)) + scale_steps, 0, top_step)
    centred = (block_scale * scales * top_code - (high + low)) / 2  # puts the middle code at the middle of the weights
    # Where an outlier has spread the codes out, so do the trials, to cover every offset between two codes.
    stride = maximum(spacing * _inverse(block_minimum) / len(reach.minimums), 1)
    minimums = clip(_nearest(centred * _inverse(block_minimum) + stride * minimum_steps), 0, top_step)
    best = _best_trial(weights, weights + block_minimum * minimums, block_scale * scales, format_)
    group_scales, group_minimums = _picked(scales, best), _picked(minimums, best)
    codes = _codes(weights + block_minimum * group_minimums, block_scale * group_scales, format_)
    return BlockNumbers(codes.astype(INT32), block_scale, block_minimum, group_scales, group_minimums)


def _search_around_zero(weights: Tensor, format_: BlockFormat) -> BlockNumbers:
    """For `weight = scale * group scale * code`, where both integers are signed."""
    reach, (bottom_code, _), (_, top_step) = _REACH[format_.name], _limits(format_.codes), _limits(format_.group_scales)
    low, high = weights.min(_WEIGHT, keepdims=True), weights.max(_WEIGHT, keepdims=True)
    spacing = maximum(abs(low), abs(high)) / -bottom_code
    block_scale = _float16_above(spacing.max(_GROUP, keepdims=True) / (top_step - reach.headroom))
    sizes = clip(_nearest(spacing * _inverse(block_scale)) + _along_trials(np.array(reach.scales)), 0, top_step)
    # Codes reach one further below zero than above it, so the largest weight is sent that way.
    scales = where(abs(high) > abs(low), -sizes, sizes)
    group_scales = _picked(scales, _best_trial(weights, weights, block_scale * scales, format_))
    codes = _codes(weights, block_scale * group_scales, format_)
    return BlockNumbers(codes.astype(INT32), block_scale, None, group_scales, None)


def _best_trial(weights: Tensor, shifted: Tensor, spacings: Tensor, format_: BlockFormat) -> Tensor:
    """True at each group's first trial with the least error. `shifted` is the weights plus each trial's minimum."""
    # Large weights matter more to a model than their share of the squared error.
    importance = abs(weights) + sqrt((weights * weights).mean(_WEIGHT, keepdims=True))
    misses = _codes(shifted, spacings, format_) * spacings - shifted
    errors = (importance * misses * misses).sum(_WEIGHT, keepdims=True)
    count = errors.shape[_TRIAL]
    numbers = _along_trials(np.arange(count))
    first = where(errors == errors.min(_TRIAL, keepdims=True), numbers, count).min(_TRIAL, keepdims=True)
    best: Tensor = numbers == first
    return best


def _picked(tried: Tensor, best: Tensor) -> Tensor:
    return where(best, tried, 0).sum(_TRIAL, keepdims=True)


def _codes(shifted: Tensor, spacing: Tensor, format_: BlockFormat) -> Tensor:
    bottom, top = _limits(format_.codes)
    nearest = _nearest(shifted * _inverse(spacing))
    # Unlike `clip`, these take one instruction each, and turn NaN into a code.
    above_bottom = where(nearest > bottom, nearest, bottom)
    return where(above_bottom < top, above_bottom, top)


def _limits(field: Field | None) -> tuple[int, int]:
    """The least and the greatest value."""
    assert field is not None
    least = -(1 << field.bits - 1) if field.signed else -field.zero
    return least, least + (1 << field.bits) - 1


def _along_trials(values: Array) -> Tensor:
    return tensor(values.astype(FLOAT32).reshape(1, 1, -1, 1, 1))


def _nearest(x: Tensor) -> Tensor:
    return floor(x + 0.5)


def _inverse(x: Tensor) -> Tensor:
    return where(x == 0, 0, 1 / x)


def _float16_above(x: Tensor) -> Tensor:
    """Rounding down would clip the largest weights, and badly where the factor is subnormal, as it often is."""
    nudged = x * (1 + _FLOAT16_PRECISION) + _LEAST_FLOAT16 / 2
    return where(x == 0, 0, maximum(nudged, _LEAST_FLOAT16)).astype(FLOAT16).astype(FLOAT32)
