"""Shapes, names and axes, as users give them."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from einloom._ir.extents import Shape, lower_bound, upper_bound
from einloom._ir.types import Names
from einloom._ir.value import Value
from einloom._tensor.values.bare import Axes
from einloom._tensor.values.dynamic import as_extent, is_extent
from einloom._tensor.values.operands import dtype_error, shape_error, show


def as_shape(operation: str, shape: Any) -> Shape:
    extents = tuple(map(as_extent, shape if isinstance(shape, Iterable) and not _is_scalar(shape) else [shape]))
    for extent in extents:
        if lower_bound(extent) < 0:
            problem = "is negative" if upper_bound(extent) < 0 else "can be negative"
            raise shape_error(f"{operation}: the extent {extent} in {list(extents)} {problem}")
    return extents


def _is_scalar(x: Any) -> bool:
    return is_extent(x) or getattr(x, "ndim", None) == 0


def as_names(operation: str, names: Any, shape: Shape) -> Names:
    if names is None:
        return None
    if isinstance(names, np.dtype | type):
        raise shape_error(f"{operation}: this argument is for the names of the axes; give a dtype as dtype=")
    listed = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    if not all(isinstance(name, str) and name for name in listed):
        raise shape_error(f"{operation}: axis names must be non-empty strings, but got {listed}; name all axes or none")
    if len(listed) != len(shape):
        raise shape_error(f"{operation}: the names {listed} do not fit the shape {list(shape)}; give one per axis")
    if len(set(listed)) < len(listed):
        twice = next(name for name in listed if listed.count(name) > 1)
        raise shape_error(f'{operation}: the axis "{twice}" would appear twice in {listed}; rename one of them')
    return listed or None


def axis_of(operation: str, x: Value, axis: Any) -> int:
    if isinstance(axis, str):
        if axis not in (x.names or ()):
            way_out = "" if x.names else "; name its axes with .named(...), or give the axis by number"
            raise shape_error(f'{operation}: {show(x, "x")} has no axis "{axis}"{way_out}')
        return (x.names or ()).index(axis)
    if isinstance(axis, np.ndarray) and not axis.ndim:
        axis = axis.item()
    if not isinstance(axis, int | np.integer) or isinstance(axis, bool):
        raise dtype_error(f"{operation}: an axis is an int or a name, not {axis!r}")
    if not -x.rank <= axis < x.rank:
        raise shape_error(f"{operation}: {show(x, 'x')} has no axis {axis}")
    return operator.index(axis) % x.rank


def axes_of(operation: str, x: Value, axes: Axes) -> tuple[int, ...]:
    """Axis numbers in the order given; None means all."""
    if axes is None:
        return tuple(range(x.rank))
    listed = axes if isinstance(axes, Iterable) and not isinstance(axes, str) and not _is_scalar(axes) else [axes]
    numbers = tuple(axis_of(operation, x, axis) for axis in listed)
    if len(set(numbers)) < len(numbers):
        raise shape_error(f"{operation}: {axes} repeats an axis of {show(x, 'x')}")
    return numbers
