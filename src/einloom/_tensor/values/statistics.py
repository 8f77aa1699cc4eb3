"""Reductions and running sums, with NumPy's dtypes and conventions."""

from __future__ import annotations

from typing import Any

from einloom._ir.builder import emit_one
from einloom._ir.extents import product
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import reductions, shapes
from einloom._ops.reducing import Kind
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, FLOAT64, FLOATS, INT64, as_dtype
from einloom._tensor.values.bare import Axes, Axis, Operand
from einloom._tensor.values.operands import axes_of, axis_of, shape_error, show, value_of


def _finish(result: Value, x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    if keepdims:
        result = shapes.reshape(result, tuple(1 if a in axes else e for a, e in enumerate(x.shape)), x.names)
    return result


def _summable(x: Operand, dtype: Any) -> Value:
    value = value_of(x)
    default = value.dtype if value.dtype in FLOATS else INT64
    return ew.cast(value, default if dtype is None else as_dtype(dtype))


def _averageable(x: Operand, dtype: Any) -> tuple[Value, dtypes.DType]:
    """The values in a dtype that holds them exactly, and the dtype of their mean."""
    value = value_of(x)
    result = dtypes.floating(value.dtype) if dtype is None else as_dtype(dtype)
    exact = value.dtype in FLOATS and result != FLOAT64
    return ew.widen(value) if exact else ew.cast(value, FLOAT64), result


def _require_elements(operation: str, x: Value, axes: tuple[int, ...]) -> None:
    count = product(x.shape[axis] for axis in axes)
    if count == 0:
        raise shape_error(f"{operation}: {show(x, 'x')} is empty along the reduced axes, so there is no answer")


def sum(x: Operand, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    value = _summable(x, dtype)
    axes = axes_of("sum", value, axis)
    return _finish(reductions.reduce("max" if value.dtype == BOOL else "sum", value, axes), value, axes, keepdims)


def mean(x: Operand, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    value, result = _averageable(x, dtype)
    axes = axes_of("mean", value, axis)
    return _finish(ew.cast(reductions.mean(value, axes), result), value, axes, keepdims)


def var(x: Operand, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    value, result = _averageable(x, dtype)
    axes = axes_of("var", value, axis)
    deviation = ew.subtract(value, shapes.expand(reductions.mean(value, axes), value.type, axes))
    squares = reductions.reduce_sum(ew.multiply(deviation, deviation), axes)
    count = ew.lift(product(value.shape[a] for a in axes), squares.type)
    return _finish(ew.cast(ew.divide(squares, ew.maximum(ew.subtract(count, ddof), 0)), result), value, axes, keepdims)


def _extreme(kind: Kind, x: Operand, axis: Axes, keepdims: bool) -> Value:
    value = value_of(x)
    axes = axes_of(kind, value, axis)
    _require_elements(kind, value, axes)
    return _finish(reductions.reduce(kind, value, axes), value, axes, keepdims)


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return _extreme("max", x, axis, keepdims)


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return _extreme("min", x, axis, keepdims)


def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    value = ew.cast(value_of(x), BOOL)
    axes = axes_of("any", value, axis)
    return _finish(reductions.reduce("max", value, axes), value, axes, keepdims)


def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    value = ew.cast(value_of(x), BOOL)
    axes = axes_of("all", value, axis)
    return _finish(reductions.reduce("min", value, axes), value, axes, keepdims)


def _along(operation: str, x: Value, axis: Axis | None) -> tuple[Value, int]:
    """NumPy's convention that no axis means the flattened tensor."""
    return (shapes.reshape(x, (product(x.shape),)), 0) if axis is None else (x, axis_of(operation, x, axis))


def argmax(x: Operand, axis: Axis | None = None, *, keepdims: bool = False) -> Value:
    value = value_of(x)
    axes = axes_of("argmax", value, axis)
    _require_elements("argmax", value, axes)
    return _finish(reductions.argmax(*_along("argmax", value, axis)), value, axes, keepdims)


def cumsum(x: Operand, axis: Axis | None = None, dtype: Any = None) -> Value:
    value, along = _along("cumsum", _summable(x, dtype), axis)
    last = value.rank - 1
    sums = emit_one(reductions.CumulativeSum(), shapes.move_axis(value, along, last))
    return shapes.move_axis(sums, last, along)
