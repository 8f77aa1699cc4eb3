"""Functions that rearrange, join and cut tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from einloom._ir import extents
from einloom._ir.builder import emit
from einloom._ir.extents import exact_quotient
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import shapes
from einloom._tensor.indexing import take
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor, as_tensor
from einloom._tensor.values import shaping
from einloom._tensor.values.alignment import align, fit, require_alike
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.axes import as_names, as_shape, axes_of, axis_of
from einloom._tensor.values.bare import Axes, Axis, Operand
from einloom._tensor.values.dynamic import as_extent, present_extent, static_extent
from einloom._tensor.values.entries import window
from einloom._tensor.values.operands import as_type, dtype_error, promoted, shape_error, show, value_of
from einloom._tensor.values.shaping import common_shape

_REPEATING_MODES = ("edge", "reflect", "symmetric", "wrap")


@explains_keywords
def reshape(x: Operand, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The result is unnamed; `split_axis` and `merge_axes` keep names. No tensor changes, so `copy` has no effect."""
    return Tensor(shaping.reshape(x, shape))


@explains_keywords
def transpose(x: Operand, axes: Axes = None) -> Tensor:
    return Tensor(shaping.transpose(x, axes))


@explains_keywords
def broadcast_to(x: Operand, shape: Any) -> Tensor:
    value, target = value_of(x), as_shape("broadcast_to", shape)
    if value.names is not None and target != value.shape:
        raise shape_error(f"broadcast_to: {show(value, 'x')} is named; add axes to it with .expand(name=size)")
    return Tensor(fit("broadcast_to", value, TensorType(value.dtype, target, value.names)))


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """Each with the shape that an elementwise function of them all would have, and its own dtype."""
    return tuple(map(Tensor, align("broadcast_arrays", list(map(value_of, arrays))))) if arrays else ()


def broadcast_shapes(*shapes: Any) -> tuple[int, ...]:
    listed = [as_shape("broadcast_shapes", shape) for shape in shapes]
    return tuple(present_extent(extent, as_tensor) for extent in common_shape("broadcast_shapes", listed))


def _at_least_one(operation: str, tensors: Iterable[Operand]) -> list[Operand]:
    if not isinstance(tensors, Iterable):
        raise dtype_error(f"{operation} needs a list of tensors, not a {type(tensors).__name__}")
    if not (listed := list(tensors)):
        raise shape_error(f"{operation} needs at least one tensor")
    return listed


def in_one_order(operation: str, tensors: Iterable[Operand]) -> list[Value]:
    values = promoted(_at_least_one(operation, tensors))
    require_alike(operation, values)
    first = values[0]
    for value in values:
        if value.rank != first.rank or set(value.names or ()) != set(first.names or ()):
            raise shape_error(f"{operation}: {show(first)} and {show(value)} must have the same axes")
    return [shapes.permute(x, axes_of(operation, x, first.names)) for x in values]


@explains_keywords
def concat(tensors: Iterable[Operand], axis: Axis | None = 0) -> Tensor:
    if axis is None:
        tensors, axis = [reshape(x, -1) for x in _at_least_one("concat", tensors)], 0
    return Tensor(joined("concat", in_one_order("concat", tensors), axis))


def joined(operation: str, values: Sequence[Value], axis: Axis) -> Value:
    along = axis_of(operation, values[0], axis)
    for value in values:
        if shapes.with_extent(value.type, along, 0) != shapes.with_extent(values[0].type, along, 0):
            raise shape_error(f"{operation} along {axis!r}: {show(values[0])} and {show(value)} differ on another axis")
    return shapes.concat(values, along)


@explains_keywords
def stack(tensors: Iterable[Operand], axis: Axis = 0) -> Tensor:
    """Join along a new axis. For named tensors `axis` is its name, and it goes first."""
    values = in_one_order("stack", tensors)
    first = values[0]
    for value in values:
        if value.shape != first.shape:
            raise shape_error(f"stack: {show(first)} and {show(value)} must have the same shape")
    if first.rank and isinstance(axis, str) != (first.names is not None):
        kind = "a name" if first.names else "a number"
        raise shape_error(f"stack: the new axis of {show(first)} needs {kind}, not {axis!r}")
    names = as_names("stack", (axis, *(first.names or ())), (1, *first.shape)) if isinstance(axis, str) else None
    along = axis_of("stack", Value(TensorType(first.dtype, (len(values), *first.shape), names)), axis)
    shape = (*first.shape[:along], 1, *first.shape[along:])
    return Tensor(shapes.concat([shapes.reshape(value, shape, names) for value in values], along))


@explains_keywords
def split(x: Operand, indices_or_sections: Any, axis: Axis = 0) -> list[Tensor]:
    value = value_of(x)
    along = axis_of("split", value, axis)
    extent = value.shape[along]
    if not isinstance(indices_or_sections, Iterable) or getattr(indices_or_sections, "ndim", None) == 0:
        count = static_extent(as_extent(indices_or_sections))
        size = exact_quotient(extent, count) if count > 0 else None
        if size is None:
            raise shape_error(f"split: axis {axis!r} of {show(value, 'x')} does not divide into {count} equal parts")
        windows = [(size * part, size) for part in range(count)]
    else:
        cuts = [None, *indices_or_sections, None]
        windows = [window(slice(start, stop), extent)[:2] for start, stop in zip(cuts, cuts[1:])]  # noqa: RUF007
    sizes = tuple(size for _, size in windows)
    if sum(sizes) == extent:
        return [Tensor(part) for part in emit(shapes.Split(along, sizes), value)]
    return [Tensor(shapes.narrow(value, along, start, size)) for start, size in windows]


def _per_side(what: str, x: Value, given: Any) -> list[Sequence[Any]]:
    """NumPy's forms of `pad_width`: a (before, after) pair for each axis."""
    if isinstance(given, Mapping):
        by_axis = {axis_of("pad", x, axis): sides for axis, sides in given.items()}
        given = [
            sides if isinstance(sides := by_axis.get(axis, 0), Iterable) else (sides, sides) for axis in range(x.rank)
        ]
    if isinstance(given, Tensor):
        return [(given, given)] * x.rank
    try:
        return list(np.broadcast_to(np.array(given, object), (x.rank, 2)))
    except ValueError:
        raise shape_error(f"pad: {what}={given!r} is not a (before, after) pair per axis of {show(x, 'x')}") from None


@explains_keywords
def pad(x: Operand, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """`pad_width` may also be a dict from axis to width."""
    if mode != "constant" and mode not in _REPEATING_MODES:
        raise argument_error(f"pad: mode must be one of {('constant', *_REPEATING_MODES)}, not {mode!r}")
    value = value_of(x)
    fills = _per_side("constant_values", value, constant_values)
    for axis, sides in enumerate(_per_side("pad_width", value, pad_width)):
        widths = as_shape("pad", sides)
        if widths == (0, 0):
            continue
        if mode == "constant":
            before, after = [
                fit("pad", as_type(fill, value.dtype), shapes.with_extent(value.type, axis, width))
                for fill, width in zip(fills[axis], widths)
            ]
            value = shapes.concat([before, value, after], axis)
        else:
            value = _repeat_edges(value, axis, widths, mode)
    return Tensor(value)


def _repeat_edges(x: Value, axis: int, widths: Any, mode: Any) -> Value:
    extent = x.shape[axis]
    if not all(isinstance(e, int) for e in (extent, *widths)) or extent == 0:
        raise shape_error(f"pad: mode={mode!r} needs a static, non-empty axis, but got {show(x, 'x')}")
    return take(Tensor(x), np.pad(np.arange(extents.upper_bound(extent)), widths, mode), axis)._value
