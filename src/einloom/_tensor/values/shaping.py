"""Reshaping and transposing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from einloom._ir.extents import Extent, Shape, exact_quotient, product
from einloom._ir.value import Value
from einloom._ops import shapes
from einloom._tensor.values.axes import as_shape, axes_of
from einloom._tensor.values.bare import Axes, Operand
from einloom._tensor.values.dynamic import as_extent
from einloom._tensor.values.operands import shape_error, show, value_of


def resolve_shape(operation: str, subject: str, size: Extent, requested: Any) -> Shape:
    """The requested shape with its -1, if any, filled in so that it holds `size` elements."""
    listed = [as_extent(e) for e in (requested if isinstance(requested, Iterable) else [requested])]
    shape = list(listed)
    if listed.count(-1) == 1:
        missing = exact_quotient(size, product(e for e in listed if e != -1))
        if missing is not None:
            shape[listed.index(-1)] = missing
    if -1 in shape or product(shape) != size:
        raise shape_error(f"{operation}: {subject} has {size} elements, which do not fill {listed}")
    return as_shape(operation, shape)


def common_shape(operation: str, listed: Sequence[Shape]) -> Shape:
    if (shape := shapes.stretched_shape(listed)) is None:
        shown = " and ".join(str(list(own)) for own in listed)
        raise shape_error(f"{operation}: the shapes {shown} do not broadcast; extents must be equal or 1")
    return shape


def reshape(x: Operand, shape: Any) -> Value:
    value = value_of(x)
    return shapes.reshape(value, resolve_shape("reshape", show(value, "x"), product(value.shape), shape))


def transpose(x: Operand, axes: Axes = None) -> Value:
    value = value_of(x)
    order = tuple(reversed(range(value.rank))) if axes is None else axes_of("transpose", value, axes)
    if len(order) != value.rank:
        raise shape_error(f"transpose: {axes} must list every axis of {show(value, 'x')}")
    return shapes.permute(value, order)


def matrix_transpose(operation: str, x: Operand) -> Value:
    value = value_of(x)
    if value.rank < 2:
        raise shape_error(f"{operation} needs at least two axes, but got {value.type}")
    return shapes.move_axis(value, value.rank - 1, value.rank - 2)
