"""Operations on axis names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from einloom._ir.extents import product
from einloom._ir.value import Value
from einloom._ops import shapes
from einloom._ops.rules import other_axes
from einloom._tensor.values.alignment import require_same_extent
from einloom._tensor.values.axes import as_names, as_shape, axes_of, axis_of
from einloom._tensor.values.bare import Axis, Operand
from einloom._tensor.values.operands import shape_error, show, value_of
from einloom._tensor.values.shaping import resolve_shape


def names_of(operation: str, x: Value) -> tuple[str, ...]:
    if x.rank and x.names is None:
        raise shape_error(f"{operation} works on axis names, but {show(x, 'x')} has none; add them with .named(...)")
    return x.names or ()


def named(value: Value, names: Sequence[Any] | None) -> Value:
    if names is not None and len(names) == 1 and isinstance(names[0], tuple | list):
        names = names[0]
    return shapes.rename(value, as_names("named", names, value.shape))


def rename(value: Value, new_names: Mapping[str, str]) -> Value:
    axes_of("rename", value, list(new_names))
    names = [new_names.get(name, name) for name in names_of("rename", value)]
    return shapes.rename(value, as_names("rename", names, value.shape))


def split_axis(value: Value, axis: Axis, sizes: Mapping[str, int]) -> Value:
    names, at = names_of("split_axis", value), axis_of("split_axis", value, axis)
    parts = resolve_shape("split_axis", f'"{names[at]}" of {show(value, "x")}', value.shape[at], sizes.values())
    shape = (*value.shape[:at], *parts, *value.shape[at + 1 :])
    return shapes.reshape(value, shape, as_names("split_axis", (*names[:at], *sizes, *names[at + 1 :]), shape))


def merge_axes(value: Value, axes: Sequence[Axis], name: str) -> Value:
    names, merged = names_of("merge_axes", value), axes_of("merge_axes", value, axes)
    if not merged:
        raise shape_error("merge_axes needs at least one axis; add a new one with .expand(name=1)")
    others = other_axes(value.rank, merged)
    before, after = others[: min(merged)], others[min(merged) :]
    extents = value.shape
    shape = (*[extents[a] for a in before], product(extents[a] for a in merged), *[extents[a] for a in after])
    new_names = as_names("merge_axes", (*[names[a] for a in before], name, *[names[a] for a in after]), shape)
    return shapes.reshape(shapes.permute(value, (*before, *merged, *after)), shape, new_names)


def expand(value: Value, sizes: Mapping[str, Any]) -> Value:
    shape = value.shape + as_shape("expand", sizes.values())
    names = as_names("expand", (*names_of("expand", value), *sizes), shape)
    return shapes.broadcast(value, shape, range(value.rank), names)


def expand_like(value: Value, other: Operand) -> Value:
    own, like = names_of("expand_like", value), value_of(other)
    sizes = dict(zip(names_of("expand_like", like), like.shape))
    for name in own:
        if sizes.pop(name, None) is not None:
            require_same_extent("expand_like", name, value, like)
    return expand(value, sizes)
