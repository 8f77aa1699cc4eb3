"""`x[...]`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from einloom._errors import ArgumentError, Error, OutOfRangeError, caller_location, located
from einloom._integers import ceil_div
from einloom._ir.extents import Extent, lower_bound, maximum, minimum, upper_bound
from einloom._ir.types import select_axes
from einloom._ir.value import Value
from einloom._ops import shapes
from einloom._ops.rules import other_axes
from einloom._tensor.values.dynamic import as_extent, is_extent, static_extent
from einloom._tensor.values.operands import axes_of, dtype_error, index_value, shape_error, show
from einloom._tensor.values.positions import describe_axis, gather


class _BadSubscript(Error, IndexError, ValueError):
    pass


def _refuse(message: str) -> _BadSubscript:
    return _BadSubscript(located(message, caller_location()))


def window(part: slice, extent: Extent) -> tuple[Extent, Extent, int]:
    """The start, size and step that a slice selects, clamped as in Python."""
    step = 1 if part.step is None else static_extent(as_extent(part.step))
    if step == 0:
        raise ArgumentError("a slice's step must not be zero")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def position(given: Any, default: Extent) -> Extent:
        if given is None:
            return default
        index = as_extent(given)
        if lower_bound(index) < 0 <= upper_bound(index):
            # Add the extent only where the index turns out to be negative.
            index = index + extent * minimum(maximum(-index, 0), 1)
        elif upper_bound(index) < 0:
            index = index + extent
        return minimum(maximum(index, low), high)

    start, stop = position(part.start, low if step > 0 else high), position(part.stop, high if step > 0 else low)
    size = maximum(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)
    return (0, 0, 1) if size == 0 else (start, size, step)


def _element(x: Value, axis: int, index: Extent) -> Value:
    extent = x.shape[axis]
    position = index + extent if upper_bound(index) < 0 else index
    if upper_bound(position) < 0 or upper_bound(extent - position) <= 0:
        message = f"index {index} is out of range for {describe_axis(x, axis)}"
        raise OutOfRangeError(located(message, caller_location()))
    if lower_bound(position) < 0 or lower_bound(extent - position) <= 0:
        return gather("take", x, index_value("take", index), axis)
    rest = select_axes(x.type, other_axes(x.rank, [axis]))
    return shapes.reshape(shapes.narrow(x, axis, position, 1), rest.shape, rest.names)


def _entries(x: Value, index: Any) -> list[Any]:
    """The subscript as one entry per axis, besides any None."""
    if isinstance(index, Mapping):
        by_axis = dict(zip(axes_of("indexing", x, list(index)), index.values()))
        index = tuple(by_axis.get(axis, slice(None)) for axis in range(x.rank))
    entries = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    missing = x.rank - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if missing < 0 or len(ellipses) > 1:
        raise _refuse(f"the subscript has too many entries for {show(x, 'x')}")
    at = ellipses[0] if ellipses else len(entries)
    entries[at : at + 1] = [slice(None)] * missing
    for entry in entries:
        if isinstance(entry, str):
            raise dtype_error(f'"{entry}" is not an index; select by name with x[{{"{entry}": ...}}]')
        if isinstance(entry, bool | np.bool_):
            raise dtype_error("a boolean is not an index; select with el.where")
    return [e if e is None or isinstance(e, slice) or is_extent(e) else index_value("indexing", e) for e in entries]


def getitem(value: Value, index: Any) -> Value:
    entries = _entries(value, index)
    arrays = [i for i, entry in enumerate(entries) if isinstance(entry, Value) and entry.rank]
    if len(arrays) > 1:
        raise _refuse("a subscript takes one integer array at most; use el.take_along_axis, or index twice")
    axis, pending = 0, 0
    for entry in entries:
        if entry is None:
            if value.names is not None:
                raise shape_error(f"None would add an unnamed axis to {show(value, 'x')}; use .expand(name=1)")
            value = shapes.reshape(value, (*value.shape[:axis], 1, *value.shape[axis:]))
        elif isinstance(entry, slice):
            value = shapes.narrow(value, axis, *window(entry, value.shape[axis]))
        elif not isinstance(entry, Value):
            value, axis = _element(value, axis, as_extent(entry)), axis - 1
        elif not entry.rank:
            value, axis = gather("take", value, entry, axis), axis - 1
        else:
            pending = axis
        axis += 1
    if not arrays:
        return value
    indices = entries[arrays[0]]
    value = gather("take", value, indices, pending)
    # NumPy counts ints as arrays too, and moves the array's axes to the front if a slice comes between them.
    chosen = [i for i, entry in enumerate(entries) if entry is not None and not isinstance(entry, slice)]
    if value.names is None and chosen[-1] - chosen[0] >= len(chosen):
        own = range(pending, pending + indices.rank)
        value = shapes.permute(value, (*own, *other_axes(value.rank, own)))
    return value
