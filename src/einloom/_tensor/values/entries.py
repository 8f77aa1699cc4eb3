"""What stands between the brackets of a subscript, as entries that each know their axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from einloom._errors import OutOfRangeError, ShapeError, TraceError, caller_location, located
from einloom._integers import ceil_div
from einloom._ir.builder import eagerly
from einloom._ir.extents import Extent, lower_bound, maximum, minimum, upper_bound
from einloom._ir.types import select_axes
from einloom._ir.value import Value, constant
from einloom._storage.dtypes import BOOL, INT64
from einloom._tensor.values.alignment import require_alike
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.axes import axes_of
from einloom._tensor.values.bare import BareTensor
from einloom._tensor.values.dynamic import as_extent, is_extent, static_extent
from einloom._tensor.values.operands import dtype_error, index_value, shape_error, show, value_of
from einloom._tensor.values.positions import describe_axis


class SliceEntry(NamedTuple):
    axis: int
    start: Extent
    size: Extent
    step: int


class IntegerEntry(NamedTuple):
    """A position that is sure to lie inside its axis."""

    axis: int
    position: Extent


class ArrayEntry(NamedTuple):
    """Integers of any rank, not yet checked. Those that stand for `True` or `False` index no axis."""

    axis: int | None
    indices: Value


class MaskEntry(NamedTuple):
    axes: tuple[int, ...]  # one for each of the mask's own
    mask: Value


# None adds an axis. An ellipsis stays beside the slices that it stands for, since it parts arrays even without any.
SubscriptEntry: TypeAlias = SliceEntry | IntegerEntry | ArrayEntry | MaskEntry | EllipsisType | None


class _BadSubscript(ShapeError, IndexError):
    pass


def bad_subscript(message: str) -> ShapeError:
    return _BadSubscript(located(message, caller_location()))


def window(part: slice, extent: Extent) -> tuple[Extent, Extent, int]:
    """The start, size and step that a slice selects, clamped as in Python."""
    step = 1 if part.step is None else static_extent(as_extent(part.step))
    if step == 0:
        raise argument_error("a slice's step must not be zero")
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
    if size == 0:
        return 0, 0, 1
    return start, size, 1 if upper_bound(size) == 1 and lower_bound(start) >= 0 else step


def whole_axis(x: Value, axis: int) -> SliceEntry:
    return SliceEntry(axis, 0, x.shape[axis], 1)


def parse(x: Value, index: Any) -> list[SubscriptEntry]:
    """Entries that cover each axis of `x` once."""
    if isinstance(index, Mapping):
        return _by_name(x, index)
    items = list(map(_as_item, index if isinstance(index, tuple) else [index]))
    if len(items) == 1 and _is_mask(items[0]) and items[0].names and x.names:
        axes = axes_of("indexing with a mask", x, items[0].names)
        others = [whole_axis(x, axis) for axis in range(x.rank) if axis not in axes]
        return [*others[: min(axes)], _mask_entry(x, axes, items[0]), *others[min(axes) :]]
    ellipses, spare = sum(item is Ellipsis for item in items), x.rank - sum(map(_axes_taken, items))
    if ellipses > 1:
        raise bad_subscript("a subscript can have only one ellipsis")
    if spare < 0:
        raise bad_subscript(f"the subscript has too many entries for {show(x, 'x')}")
    entries: list[SubscriptEntry] = []
    axis = 0
    for item in items if ellipses else [*items, Ellipsis]:
        if item is Ellipsis:
            entries += [Ellipsis, *[whole_axis(x, own) for own in range(axis, axis + spare)]]
            axis += spare
        else:
            entries.append(_entry(x, axis, item))
            axis += _axes_taken(item)
    return entries


def _by_name(x: Value, index: Mapping[Any, Any]) -> list[SubscriptEntry]:
    items = dict(zip(axes_of("indexing", x, list(index)), map(_as_item, index.values())))
    for axis, item in items.items():
        if item is not Ellipsis and _axes_taken(item) != 1:
            raise bad_subscript(f"{describe_axis(x, axis)} takes an integer, a slice, integers or a mask of one axis")
    chosen = [items.get(axis, Ellipsis) for axis in range(x.rank)]
    return [whole_axis(x, axis) if item is Ellipsis else _entry(x, axis, item) for axis, item in enumerate(chosen)]


def _as_item(given: Any) -> Any:
    """None, an ellipsis, a slice or an extent as it is, and any other as a value: a mask, or int64."""
    if isinstance(given, str):
        raise dtype_error(f'"{given}" is not an index; select by name with x[{{"{given}": ...}}]')
    is_integer = is_extent(given) and not isinstance(given, bool)
    if given is None or given is Ellipsis or isinstance(given, slice) or is_integer:
        return given
    if isinstance(given, BareTensor):
        kind = given.dtype
    else:
        try:
            kind = np.asarray(given).dtype
        except ValueError as error:
            raise bad_subscript(f"this {type(given).__name__} is no array of indices: {error}") from None
        except TraceError:
            kind = value_of(given).dtype  # which says how to join traced indices
    if kind == BOOL:
        return value_of(given)
    if isinstance(given, BareTensor) and given._value.scope is None and given._value.stored().on_host:
        with eagerly():  # so that indices which are known stay known
            return index_value("indexing", given)
    return index_value("indexing", given)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Value) and item.dtype == BOOL


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return int(item.rank) if _is_mask(item) else 1


def _entry(x: Value, axis: int, item: Any) -> SubscriptEntry:
    if _axes_taken(item) == 0 and x.names is not None:
        what = "None" if item is None else "a boolean scalar"
        raise shape_error(f"{what} would add an unnamed axis to {show(x, 'x')}; use .expand(name=1)")
    if item is None:
        return None
    if isinstance(item, slice):
        return SliceEntry(axis, *window(item, x.shape[axis]))
    if _is_mask(item):
        axes = tuple(range(axis, axis + item.rank))
        if x.names and item.names and set(item.names) == {x.names[own] for own in axes}:
            axes = tuple(map(x.names.index, item.names))
        return _mask_entry(x, axes, item)
    return ArrayEntry(axis, item) if isinstance(item, Value) else _integer_entry(x, axis, as_extent(item))


def _integer_entry(x: Value, axis: int, index: Extent) -> IntegerEntry | ArrayEntry:
    extent = x.shape[axis]
    position = index + extent if upper_bound(index) < 0 else index
    if upper_bound(position) < 0 or upper_bound(extent - position) <= 0:
        message = f"index {index} is out of range for {describe_axis(x, axis)}"
        raise OutOfRangeError(located(message, caller_location()))
    if lower_bound(position) < 0 or lower_bound(extent - position) <= 0:
        return ArrayEntry(axis, index_value("indexing", index))  # only the run can tell
    return IntegerEntry(axis, position)


def _mask_entry(x: Value, axes: tuple[int, ...], mask: Value) -> MaskEntry:
    covered = select_axes(x.type, axes)
    if mask.names:
        require_alike("indexing with a mask", [x, mask])
    if mask.shape != covered.shape or mask.names not in (None, covered.names):
        raise bad_subscript(f"{show(mask, 'the mask ')} does not fit the axes {show(covered)} of {show(x, 'x')}")
    return MaskEntry(axes, mask)


def ignoring_mask(x: Value, entries: Sequence[SubscriptEntry], masked: MaskEntry) -> list[SubscriptEntry]:
    """The entries with whole axes in place of their one mask."""
    whole = [whole_axis(x, axis) for axis in masked.axes]
    if x.names is None:
        return [own for entry in entries for own in (whole if entry is masked else [entry])]
    others = [entry for entry in entries if isinstance(entry, SliceEntry | IntegerEntry | ArrayEntry)]
    return [*sorted([*others, *whole], key=lambda entry: entry.axis or 0)]  # a named mask's axes may lie apart


def without_masks(entries: Sequence[SubscriptEntry]) -> list[SubscriptEntry]:
    """Each mask as the positions at which it is true."""
    return [own for entry in entries for own in (_positions(entry) if isinstance(entry, MaskEntry) else [entry])]


def _positions(entry: MaskEntry) -> list[SubscriptEntry]:
    if entry.mask.scope is not None:
        message = (
            f"{show(entry.mask, 'the mask ')} is traced, and the shape of what it selects depends on its values; "
            "use el.where(mask, x, 0) or x.at[mask].set(scalar), which keep the shape, or index outside the transform"
        )
        raise TraceError(located(message, caller_location()))
    mask = entry.mask.stored().read()
    if not entry.axes:
        return [ArrayEntry(None, constant(np.zeros(int(mask), INT64)))]
    positions = np.nonzero(mask.transpose(np.argsort(entry.axes)))
    return [ArrayEntry(axis, constant(own.astype(INT64))) for axis, own in zip(sorted(entry.axes), positions)]
