"""Pooling."""

from __future__ import annotations

from typing import Any

from einloom._ir.builder import emit_one
from einloom._ir.extents import product, upper_bound
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.pooling import MaxPool, SumPool
from einloom._ops.shapes import concat, full, rename, with_extent
from einloom._ops.windows import SlidingWindow, places_that_fit
from einloom._storage import dtypes
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import shape_error, show, value_of
from einloom.nn._sliding import checked_at_run_time, whole_per_axis

_Pair = int | tuple[int, int]


@explains_keywords
def max_pool2d(x: Operand, size: _Pair, stride: _Pair | None = None, padding: _Pair = 0) -> Tensor:
    """`x` is NHWC, by position, and keeps its names. The stride is `size` unless it is given."""
    given = value_of(x)
    windows = _windows("max_pool2d", given, size, stride, padding)
    padded, lowest = rename(given, None), dtypes.extreme(given.dtype, highest=False)
    for window in windows:
        if window.start != 0:
            margin = full(lowest, with_extent(padded.type, window.axis, -window.start))
            padded = concat([margin, padded, margin], window.axis)
    inside = tuple(SlidingWindow(window.axis, window.places, window.width, window.stride) for window in windows)
    return _finished("max_pool2d", emit_one(MaxPool(inside), padded), given, windows)


@explains_keywords
def avg_pool2d(x: Operand, size: _Pair, stride: _Pair | None = None, padding: _Pair = 0) -> Tensor:
    """Like `max_pool2d`. Padding counts as zeros."""
    given = value_of(x)
    windows, dtype = _windows("avg_pool2d", given, size, stride, padding), dtypes.floating(given.dtype)
    sums = emit_one(SumPool(windows), ew.cast(rename(given, None), dtypes.arithmetic(dtype)))
    means = ew.divide(sums, product(window.width for window in windows))
    return _finished("avg_pool2d", ew.cast(means, dtype), given, windows)


def _windows(operation: str, x: Value, size: Any, stride: Any, padding: Any) -> tuple[SlidingWindow, ...]:
    if x.rank != 4:
        raise shape_error(f"{operation}: {show(x, 'x')} must be [batch, height, width, channels]")
    widths, margins = whole_per_axis(operation, "size", size, 1), whole_per_axis(operation, "padding", padding, 0)
    strides = widths if stride is None else whole_per_axis(operation, "stride", stride, 1)
    windows = []
    for axis, (width, step, margin) in enumerate(zip(widths, strides, margins), 1):
        if 2 * margin > width:
            raise argument_error(f"{operation}: padding may be at most half of size, but they are {padding} and {size}")
        length = x.shape[axis] + 2 * margin
        if upper_bound(length) < width:
            raise shape_error(f"{operation}: a window of {size!r} does not fit in {show(x, 'x')}, which is NHWC")
        windows.append(SlidingWindow(axis, places_that_fit(length, width, step), width, step, start=-margin))
    return tuple(windows)


def _finished(operation: str, result: Value, x: Value, windows: tuple[SlidingWindow, ...]) -> Tensor:
    for window in windows:
        result = checked_at_run_time(operation, result, x.shape[window.axis] - 2 * window.start, window.width)
    return Tensor(rename(result, x.names))
