"""`x.at[index]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from einloom._errors import TraceError, caller_location, located
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.indexing import Fold, Overwrite, Scatter
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, FLOATS, INT32, INTEGERS, DType
from einloom._tensor.values.alignment import fit
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.entries import ArrayEntry, MaskEntry, SubscriptEntry, ignoring_mask, parse, without_masks
from einloom._tensor.values.operands import as_type, copied, dtype_error, show, to_array, value_of
from einloom._tensor.values.selection import Selection

T = TypeVar("T")


class At(Generic[T]):
    """`x.at`, which waits for a subscript."""

    def __init__(self, value: Value, wrap: Callable[[Value], T]) -> None:
        self._value, self._wrap = value, wrap

    def __getitem__(self, index: Any) -> AtIndex[T]:
        return AtIndex(self._value, parse(self._value, index), self._wrap)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise dtype_error("tensors are immutable; write x = x.at[index].set(value)")

    __iter__ = None  # Python would otherwise count through __getitem__


class AtIndex(Generic[T]):
    """`x.at[index]`. Each update gives a new tensor of the type of `x`; `values` broadcast to `x[index]`."""

    def __init__(self, value: Value, entries: Sequence[SubscriptEntry], wrap: Callable[[Value], T]) -> None:
        self._value, self._entries, self._wrap = value, entries, wrap

    def get(self) -> T:
        """`x[index]`."""
        return self._wrap(Selection(self._value, without_masks(self._entries)).read())

    def set(self, values: Operand) -> T:
        """Where an index repeats, the last of its values stays."""
        return self._updated("set", None, values)

    def add(self, values: Operand) -> T:
        """Where an index repeats, all of its values are added, in order."""
        return self._updated("add", ew.add, values)

    def multiply(self, values: Operand) -> T:
        """Where an index may repeat, all of its values count, but there is no derivative in them."""
        return self._updated("multiply", ew.multiply, values)

    def min(self, values: Operand) -> T:
        """The least of each element and its values. Those that tie share its derivative."""
        return self._updated("min", ew.minimum, values)

    def max(self, values: Operand) -> T:
        """The greatest of each element and its values. Those that tie share its derivative."""
        return self._updated("max", ew.maximum, values)

    def _updated(self, method: str, combine: ew.Elementwise | None, values: Operand) -> T:
        x, operation = self._value, f"x.at[...].{method}"
        new = _converted(values, x.dtype) if combine is None else _operand(operation, x, combine, values)
        return self._wrap(_update(operation, x, self._entries, combine, new))


def _converted(values: Operand, dtype: DType) -> Value:
    """Python's floats in a list are converted at once, not by way of float32."""
    return copied(to_array(values, dtype)) if isinstance(values, list | tuple) else as_type(values, dtype)


def _operand(operation: str, x: Value, combine: ew.Elementwise, values: Operand) -> Value:
    given = value_of(values)
    if _kind(given.dtype) > _kind(x.dtype) and 0 not in given.shape:
        raise dtype_error(f"{operation} keeps the dtype of {x.type}, which cannot hold {given.type}; use astype")
    if combine in (ew.minimum, ew.maximum) and given.dtype in INTEGERS and x.dtype in INTEGERS:
        return _saturated(given, x.dtype)
    return _converted(values, x.dtype)


def _saturated(integers: Value, dtype: DType) -> Value:
    """Wrapping round would change their order."""
    own, held = dtypes.integer_range(integers.dtype), dtypes.integer_range(dtype)
    if own[0] < held[0]:
        integers = ew.maximum(integers, held[0])
    if own[-1] > held[-1]:
        integers = ew.minimum(integers, held[-1])
    return ew.cast(integers, dtype)


def _kind(dtype: DType) -> int:
    """Each kind holds those before it."""
    return next(place for place, kind in enumerate([{BOOL}, INTEGERS, FLOATS]) if dtype in kind)


def _update(
    operation: str, x: Value, entries: Sequence[SubscriptEntry], combine: ew.Elementwise | None, new: Value
) -> Value:
    masks = [entry for entry in entries if isinstance(entry, MaskEntry)]
    if len(masks) == 1 and not any(isinstance(entry, ArrayEntry) and entry.indices.rank for entry in entries):
        is_traced = masks[0].mask.scope is not None
        if is_traced or not new.rank:
            return _update_where(operation, x, entries, masks[0], combine, new)
    selection = Selection(x, without_masks(entries))
    new = _without_leading_ones(new, len(selection.type.shape))
    return _write(x, selection, combine, fit(operation, new, selection.type))


def _without_leading_ones(new: Value, rank: int) -> Value:
    """As in NumPy, values may have more axes than their place, if those are of one element."""
    extra = new.rank - rank
    if new.names is None and extra > 0 and set(new.shape[:extra]) == {1}:
        return shapes.reshape(new, new.shape[extra:])
    return new


def _write(x: Value, selection: Selection, combine: ew.Elementwise | None, new: Value) -> Value:
    repeats = selection.may_repeat()
    # Distinct elements can be read, combined and written back, which has every derivative. A sum needs no reading.
    if combine is not None and not repeats and (selection.is_box() or combine is not ew.add):
        return _write(x, selection, None, _combined(combine, selection.read(), new))
    if selection.is_box():
        return selection.write_box(new)
    if combine is None:
        if repeats:
            return selection.scatter(x, new, lambda axis, alike: Overwrite(axis, alike=alike))
        return selection.scatter(x, new, lambda axis, _: Scatter(axis, add=False))
    # 16 bits would be rounded after each of an element's updates.
    wide = dtypes.arithmetic(_countable(x.dtype)) if repeats else _countable(x.dtype)

    def combining(axis: int, _: tuple[int, ...]) -> Scatter:
        return Scatter(axis, add=True) if combine is ew.add else Fold(axis, function=combine)

    return ew.cast(selection.scatter(ew.cast(x, wide), ew.cast(new, wide), combining), x.dtype)


def _countable(dtype: DType) -> DType:
    return INT32 if dtype == BOOL else dtype


def _combined(combine: ew.Elementwise, old: Value, new: Value) -> Value:
    dtype = _countable(old.dtype)
    return ew.cast(combine(ew.cast(old, dtype), ew.cast(new, dtype)), old.dtype)


def _update_where(
    operation: str,
    x: Value,
    entries: Sequence[SubscriptEntry],
    masked: MaskEntry,
    combine: ew.Elementwise | None,
    new: Value,
) -> Value:
    """Values that are the same wherever a mask is true need no positions, so the mask may be traced."""
    selection = Selection(x, ignoring_mask(x, entries, masked))
    region, axes = selection.type, [selection.kept_axes[axis] for axis in masked.axes]
    if region.names is None:
        behind = len(region.shape) - 1 - max(axes, default=len(region.shape) - 1)
        new = _without_leading_ones(new, behind)
        is_alike = new.rank <= behind
    else:
        is_alike = {region.names[axis] for axis in axes}.isdisjoint(new.names or ())
    if not is_alike:
        message = (
            f"{operation}: {show(masked.mask, 'the mask ')} is traced, so {show(new, 'the values ')} cannot be dealt "
            "out over the places where it is true; give a scalar, or use el.where(mask, values, x)"
        )
        raise TraceError(located(message, caller_location()))
    mask = shapes.broadcast_in_any_order(masked.mask, region.shape, axes, region.names)
    old, new = selection.read(), fit(operation, new, region)
    return _write(x, selection, None, ew.select(mask, new if combine is None else _combined(combine, old, new), old))
