"""`vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from einloom._ir.extents import Extent
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops.shapes import map_all, move_axis, rename
from einloom._passes.batch import one_row, vectorize
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.axes import as_names, axis_of
from einloom._tensor.values.operands import shape_error, show
from einloom._transforms.tracing import leaf_tensor, require_callable, trace_values, with_arguments
from einloom._trees import flatten, spread_prefix, unflatten


@explains_keywords
def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Apply `f` along an axis of its arguments, given by number or by name, or None for one that has no such axis.

    A name applies to the tensors that have it, and results keep it. Keyword arguments are mapped along their first
    axis, or by the name if `in_axes` is one.
    """
    require_callable("vmap", f)

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        axes = spread_prefix((in_axes, in_axes if isinstance(in_axes, str) else 0), (args, kwargs), "vmap: in_axes")
        chosen = [i for i, (leaf, axis) in enumerate(zip(leaves, axes)) if _has_axis(leaf, axis)]
        values = [leaf_tensor(leaves[i], "a mapped argument of vmap")._value for i in chosen]
        values = [move_axis(value, axis_of("vmap", value, axes[i]), 0) for i, value in zip(chosen, values)]
        size, name = _mapped_axis(values, axes)

        def on_rows(rows: list[Value]) -> Any:
            positional, keywords = unflatten(structure, with_arguments(leaves, chosen, map(Tensor, rows)))
            return f(*positional, **keywords)

        traced = trace_values(on_rows, [one_row(value.type) for value in values])
        flags = [True] * len(values) + [False] * len(traced.captures)
        results, batched = vectorize(traced.graph, [*values, *traced.captures], flags, size)
        places = spread_prefix(out_axes, unflatten(traced.structure, traced.output_types), "vmap: out_axes")
        rows = zip(results, batched, traced.output_types, places)
        return unflatten(traced.structure, [Tensor(_place(*row, size, name)) for row in rows])

    return mapped


def _has_axis(leaf: Any, axis: Any) -> bool:
    return axis in (getattr(leaf, "names", None) or ()) if isinstance(axis, str) else axis is not None


def _mapped_axis(values: list[Value], axes: list[Any]) -> tuple[Extent, str | None]:
    if not values:
        wanted = sorted({axis for axis in axes if isinstance(axis, str)})
        raise shape_error(f"vmap: no argument has the axis {wanted}" if wanted else "vmap: nothing is mapped over")
    for value in values:
        if value.shape[0] != values[0].shape[0]:
            raise shape_error(f"vmap: the mapped axes (shown first) of {show(values[0])} and {show(value)} differ")
    return values[0].shape[0], next((value.names[0] for value in values if value.names), None)


def _place(result: Value, batched: bool, row: TensorType, axis: Any, size: Extent, name: str | None) -> Value:
    if axis is None:
        if batched:
            raise shape_error(f"vmap: out_axes is None for a result, {row}, that varies along the mapped axis")
        return rename(result, row.names)
    result = map_all([result], [batched], size)[0]
    name = axis if isinstance(axis, str) else name
    named = name is not None and (row.names is not None or not row.shape)
    result = rename(result, as_names("vmap", (name, *(row.names or ())), result.shape) if named else None)
    return move_axis(result, 0, axis_of("vmap's out_axes", result, axis))
