"""Functions that add, remove, reorder and repeat axes, or the elements along them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from einloom._errors import ShapeError, caller_location, located
from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent, Shape, maximum
from einloom._ir.types import TensorType, nbytes, select_axes
from einloom._ir.value import Value, constant
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.indexing import Gather
from einloom._ops.rules import other_axes
from einloom._storage.allocation import require_room
from einloom._storage.dtypes import INT64, UINT64
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values import shaping
from einloom._tensor.values.arguments import argument_error, deciding_shape
from einloom._tensor.values.axes import as_names, as_shape, axes_of, axis_of
from einloom._tensor.values.bare import Axes, Axis, Operand
from einloom._tensor.values.dynamic import as_extent, is_extent, static_extent
from einloom._tensor.values.operands import dtype_error, index_value, shape_error, show, value_of
from einloom._tensor.values.statistics import along_or_flat


class _NoSuchPlace(ShapeError, IndexError):
    """The array API standard asks for an IndexError."""


@explains_keywords
def permute_dims(x: Operand, axes: Axes) -> Tensor:
    return Tensor(shaping.transpose(x, axes))


def matrix_transpose(x: Operand) -> Tensor:
    """The last two axes change places."""
    return Tensor(shaping.matrix_transpose("matrix_transpose", x))


@explains_keywords
def moveaxis(x: Operand, source: Axis | Sequence[Axis], destination: Axis | Sequence[Axis]) -> Tensor:
    """The other axes keep their order. A name as `destination` stands for the place where that axis is now."""
    value = value_of(x)
    moved, places = axes_of("moveaxis", value, source), axes_of("moveaxis", value, destination)
    if len(moved) != len(places):
        raise shape_error(f"moveaxis: source={source!r} and destination={destination!r} must list equally many axes")
    order = list(other_axes(value.rank, moved))
    for place, axis in sorted(zip(places, moved)):
        order.insert(place, axis)
    return Tensor(shapes.permute(value, order))


@explains_keywords
def expand_dims(x: Operand, axis: Axis | Sequence[Axis] = 0) -> Tensor:
    """Add axes of one element, at these places of the result. A named tensor takes their names, and they go first."""
    value, added = value_of(x), _listed(axis)
    by_name = [isinstance(one, str) for one in added]
    needs_names = value.names is not None if value.rank else any(by_name)
    if any(named != needs_names for named in by_name):
        kind = "a name" if value.names else "a number"
        raise shape_error(f"expand_dims: a new axis of {show(value, 'x')} needs {kind}, but got {axis!r}")
    rank = value.rank + len(added)
    if any(by_name) or value.names:
        shape = (1,) * len(added) + value.shape
        return Tensor(shapes.reshape(value, shape, as_names("expand_dims", (*added, *(value.names or ())), shape)))
    if not all(-rank <= static_extent(as_extent(place)) < rank for place in added):
        message = f"expand_dims: the result for {show(value, 'x')} has {rank} axes, so axis={axis!r} is out of range"
        raise _NoSuchPlace(located(message, caller_location()))
    places, extents = axes_of("expand_dims", Value(TensorType(value.dtype, (1,) * rank)), added), iter(value.shape)
    return Tensor(shapes.reshape(value, tuple(1 if place in places else next(extents) for place in range(rank))))


@explains_keywords
def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """Remove axes of one element: by default, all that are known to have one."""
    value = value_of(x)
    removed = [a for a, e in enumerate(value.shape) if e == 1] if axis is None else axes_of("squeeze", value, axis)
    if any(value.shape[a] != 1 for a in removed):
        raise shape_error(f"squeeze: axis {axis!r} of {show(value, 'x')} must have one element; index it instead")
    return Tensor(_without(value, removed))


@explains_keywords
def unstack(x: Operand, axis: Axis = 0) -> tuple[Tensor, ...]:
    """One tensor for each position along `axis`, which they lack."""
    value = value_of(x)
    along = axis_of("unstack", value, axis)
    count = static_extent(value.shape[along])
    parts = emit(shapes.Split(along, (1,) * count), value) if count else ()
    return tuple(Tensor(_without(part, [along])) for part in parts)


def _without(x: Value, axes: Iterable[int]) -> Value:
    rest = select_axes(x.type, other_axes(x.rank, axes))
    return shapes.reshape(x, rest.shape, rest.names)


@explains_keywords
def flip(x: Operand, axis: Axes = None) -> Tensor:
    value = value_of(x)
    for along in axes_of("flip", value, axis):
        value = shapes.flip(value, along)
    return Tensor(value)


@explains_keywords
def roll(x: Operand, shift: Any, axis: Axes = None) -> Tensor:
    """Move elements `shift` further, round the end. With no `axis`, as if `x` were flat. A shift may be traced."""
    value = value_of(x)
    rolled = along_or_flat("roll", value, None)[0] if axis is None else value
    shifts, axes = _listed(shift), [axis_of("roll", rolled, one) for one in _listed(0 if axis is None else axis)]
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        axes *= len(shifts)
    if len(shifts) != len(axes):
        raise shape_error(f"roll: shift={shift!r} must be one number, or have one for each of axis={axis!r}")
    for distance, along in zip(shifts, axes):
        rolled = _rolled(rolled, distance, along)
    return Tensor(shapes.reshape(rolled, value.shape, value.names))


def _rolled(x: Value, shift: Any, axis: int) -> Value:
    length = x.shape[axis]
    if isinstance(length, int) and isinstance(shift, int | np.integer):
        wrapped = int(shift) % max(length, 1)
        if not wrapped:
            return x
        return shapes.concat(emit(shapes.Split(axis, (length - wrapped, wrapped)), x)[::-1], axis)
    if getattr(shift, "dtype", None) == UINT64:  # as an index, its upper half would saturate
        shift = Tensor(ew.remainder(value_of(shift), maximum(length, 1)))
    if (distance := index_value("roll", shift)).rank:
        raise shape_error(f"roll: each shift must be one integer, not {distance.type}")
    distance = shapes.broadcast(ew.remainder(distance, maximum(length, 1)), (length,), ())
    sources = ew.subtract(shapes.iota((length,), 0), distance)
    return _taken(x, ew.select(ew.less(sources, 0), ew.add(sources, length), sources), axis)


def _taken(x: Value, positions: Value, axis: int) -> Value:
    """For a vector of positions that are sure to be in range."""
    shape = shapes.with_extent(x.type, axis, positions.shape[0]).shape
    return emit_one(Gather(axis), x, shapes.broadcast(positions, shape, [axis], x.names))


@explains_keywords
def repeat(x: Operand, repeats: Any, axis: Axis | None = None) -> Tensor:
    """Each element `repeats` times in a row. An array has a count for each, and so cannot be traced."""
    value, along = along_or_flat("repeat", value_of(x), axis)
    if not is_extent(repeats):
        way_out = "give the counts as a Python number or a NumPy array"
        counts = deciding_shape("repeat", _unconverted(repeats), way_out)
        if counts.ndim > 1 or counts.size != 1:
            return Tensor(_repeated_unevenly(value, counts, along))
        repeats = counts.item()
    (count,) = as_shape("repeat", [repeats])
    times = tuple(count if own == along else 1 for own in range(value.rank))
    return Tensor(_repeated(value, times, whole=False))


def _unconverted(counts: Operand) -> Value:
    """Converting is an operation, whose result a trace would not have even for a constant."""
    is_empty_list = isinstance(counts, list | tuple) and not counts
    value = constant(np.zeros(0, INT64)) if is_empty_list else value_of(counts)
    if value.dtype.kind not in "iu":
        raise dtype_error(f"repeat needs integers for counts, but got {value.type}; convert them with astype")
    return value


def _repeated_unevenly(x: Value, counts: Any, axis: int) -> Value:
    if counts.shape != (x.shape[axis],):
        raise shape_error(f"repeat: the counts {list(counts.shape)} must be one, or one for each of {x.shape[axis]}")
    if (counts < 0).any():
        raise argument_error(f"repeat: counts must not be negative, but one is {counts.min()}")
    positions = TensorType(INT64, (sum(counts.tolist()),))
    require_room(positions, static_extent(nbytes(positions)))
    return _taken(x, constant(np.repeat(np.arange(counts.size, dtype=INT64), counts.astype(INT64))), axis)


@explains_keywords
def tile(x: Operand, repetitions: Any) -> Tensor:
    """All of `x` several times over: a count for each of the last axes, or a dict from axis to count."""
    value = value_of(x)
    if isinstance(repetitions, Mapping):
        by_axis = dict(zip(axes_of("tile", value, list(repetitions)), repetitions.values()))
        repetitions = [by_axis.get(axis, 1) for axis in range(value.rank)]
    times = as_shape("tile", repetitions)
    if len(times) > value.rank:
        if value.names:
            raise shape_error(
                f"tile: {list(times)} would add unnamed axes to {show(value, 'x')}; use .expand(name=size)"
            )
        value = shapes.reshape(value, (1,) * (len(times) - value.rank) + value.shape)
    return Tensor(_repeated(value, (1,) * (value.rank - len(times)) + times, whole=True))


def _repeated(x: Value, times: Shape, *, whole: bool) -> Value:
    """Each axis gets a neighbour along which `x` is only broadcast, and merges with it."""
    spread: list[Extent] = []
    own = []
    for extent, count in zip(x.shape, times):
        neighbour = [] if count == 1 else [count]
        own.append(len(spread) + (len(neighbour) if whole else 0))
        spread += [*neighbour, extent] if whole else [extent, *neighbour]
    shape = tuple(extent * count for extent, count in zip(x.shape, times))
    return shapes.reshape(shapes.broadcast(x, tuple(spread), own), shape, x.names)


def _listed(given: Any) -> list[Any]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", None) != 0
    return list(given) if is_several else [given]
