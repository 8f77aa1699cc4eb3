"""Reductions and running sums, with NumPy's dtypes and conventions."""

from __future__ import annotations

from typing import Any

from einloom._ir.builder import emit_one
from einloom._ir.extents import product
from einloom._ir.types import select_axes
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import reductions, shapes
from einloom._ops.reducing import Kind
from einloom._ops.rules import addition, other_axes
from einloom._ops.running import CumulativeProduct, ProductAlong
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64, UNSIGNED, as_dtype
from einloom._tensor.values.alignment import fit
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.axes import axes_of, axis_of
from einloom._tensor.values.bare import Axes, Axis, Operand
from einloom._tensor.values.operands import as_type, dtype_error, shape_error, show, value_of


def with_kept_axes(result: Value, x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    if keepdims:
        result = shapes.reshape(result, tuple(1 if a in axes else e for a, e in enumerate(x.shape)), x.names)
    return result


def _on_its_way_to(x: Operand, dtype: Any) -> Value:
    """Python's floats are not rounded to float32 if float64 is asked for."""
    return as_type(x, FLOAT64) if dtype is not None and as_dtype(dtype) == FLOAT64 else value_of(x)


def _summable(x: Operand, dtype: Any) -> Value:
    value = _on_its_way_to(x, dtype)
    if dtype is not None:
        return ew.cast(value, as_dtype(dtype))
    if value.dtype in FLOATS:
        return value
    return ew.cast(value, UINT64 if value.dtype in UNSIGNED else INT64)


def _averageable(x: Operand, dtype: Any) -> tuple[Value, dtypes.DType]:
    """The values in a dtype that holds them exactly, and the dtype of their mean."""
    value = _on_its_way_to(x, dtype)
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
    return with_kept_axes(reductions.reduce(addition(value.dtype), value, axes), value, axes, keepdims)


def prod(x: Operand, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    value = _summable(x, dtype)
    axes = axes_of("prod", value, axis)
    if value.dtype == BOOL or not axes:
        return with_kept_axes(reductions.reduce("min", value, axes), value, axes, keepdims)
    first, others = sorted(axes)[0], other_axes(value.rank, axes)
    before, after = others[:first], others[first:]
    kept = select_axes(value.type, others)
    shape = (*kept.shape[:first], product(value.shape[a] for a in axes), *kept.shape[first:])
    rows = shapes.reshape(shapes.permute(value, (*before, *sorted(axes), *after)), shape)
    products = ew.cast(emit_one(ProductAlong(first - rows.rank), ew.widen(rows)), value.dtype)
    return with_kept_axes(shapes.reshape(products, kept.shape, kept.names), value, axes, keepdims)


def mean(x: Operand, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    value, result = _averageable(x, dtype)
    axes = axes_of("mean", value, axis)
    return with_kept_axes(ew.cast(reductions.mean(value, axes), result), value, axes, keepdims)


def var(x: Operand, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    value, result = _averageable(x, dtype)
    return ew.cast(_variance("var", value, axis, ddof, keepdims), result)


def std(x: Operand, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    value, result = _averageable(x, dtype)
    return ew.cast(ew.sqrt(_variance("std", value, axis, ddof, keepdims)), result)


def _variance(operation: str, x: Value, axis: Axes, ddof: float, keepdims: bool) -> Value:
    axes = axes_of(operation, x, axis)
    deviation = ew.subtract(x, shapes.expand(reductions.mean(x, axes), x.type, axes))
    squares = reductions.reduce_sum(ew.multiply(deviation, deviation), axes)
    count = ew.lift(product(x.shape[a] for a in axes), squares.type)
    degrees = ew.subtract(count, fit(operation, as_type(ddof, x.dtype), squares.type))
    return with_kept_axes(ew.divide(squares, ew.maximum(degrees, 0)), x, axes, keepdims)


def degrees_lost(operation: str, ddof: float, correction: float | None) -> float:
    """NumPy's name and the array API standard's for one number."""
    if correction is not None and ddof != 0:
        raise argument_error(f"{operation}: ddof and correction mean the same; give one of them")
    return ddof if correction is None else correction


def _extreme(kind: Kind, x: Operand, axis: Axes, keepdims: bool) -> Value:
    value = value_of(x)
    axes = axes_of(kind, value, axis)
    _require_elements(kind, value, axes)
    return with_kept_axes(reductions.reduce(kind, value, axes), value, axes, keepdims)


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return _extreme("max", x, axis, keepdims)


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return _extreme("min", x, axis, keepdims)


def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    value = ew.cast(value_of(x), BOOL)
    axes = axes_of("any", value, axis)
    return with_kept_axes(reductions.reduce("max", value, axes), value, axes, keepdims)


def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    value = ew.cast(value_of(x), BOOL)
    axes = axes_of("all", value, axis)
    return with_kept_axes(reductions.reduce("min", value, axes), value, axes, keepdims)


def along_or_flat(operation: str, x: Value, axis: Axis | None) -> tuple[Value, int]:
    """NumPy's convention that no axis means the flattened tensor."""
    return (shapes.reshape(x, (product(x.shape),)), 0) if axis is None else (x, axis_of(operation, x, axis))


def _position(kind: Kind, x: Operand, axis: Axis | None, keepdims: bool) -> Value:
    value, operation = value_of(x), f"arg{kind}"
    axes = axes_of(operation, value, axis)
    _require_elements(operation, value, axes)
    return with_kept_axes(
        reductions.position_of_extreme(kind, *along_or_flat(operation, value, axis)), value, axes, keepdims
    )


def argmax(x: Operand, axis: Axis | None = None, *, keepdims: bool = False) -> Value:
    return _position("max", x, axis, keepdims)


def argmin(x: Operand, axis: Axis | None = None, *, keepdims: bool = False) -> Value:
    return _position("min", x, axis, keepdims)


def cumsum(x: Operand, axis: Axis | None = None, dtype: Any = None) -> Value:
    return _running_sum(*along_or_flat("cumsum", _summable(x, dtype), axis))


def _running_sum(x: Value, axis: int) -> Value:
    return emit_one(reductions.CumulativeSum(axis - x.rank), x)


def cumulative_sum(x: Operand, axis: Axis | None, dtype: Any, include_initial: bool) -> Value:
    value, along = _to_accumulate("cumulative_sum", x, axis, dtype)
    sums = _running_sum(value, along)
    return _starting_with(0, sums, along) if include_initial else sums


def cumulative_prod(x: Operand, axis: Axis | None, dtype: Any, include_initial: bool) -> Value:
    value, along = _to_accumulate("cumulative_prod", x, axis, dtype)
    products = ew.cast(emit_one(CumulativeProduct(along - value.rank), ew.widen(value)), value.dtype)
    return _starting_with(1, products, along) if include_initial else products


def _to_accumulate(operation: str, x: Operand, axis: Axis | None, dtype: Any) -> tuple[Value, int]:
    value = _summable(x, dtype)
    if axis is None and value.rank > 1:
        raise shape_error(f"{operation}: {show(value, 'x')} has several axes; say which with axis=")
    if value.dtype == BOOL:
        raise dtype_error(f"{operation}: the dtype must be a number's, not bool")
    return along_or_flat(operation, value, axis)


def _starting_with(number: int, x: Value, axis: int) -> Value:
    return shapes.concat([shapes.full(number, shapes.with_extent(x.type, axis, 1)), x], axis)
