"""What `el.tensor` makes of its data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einloom._ir.value import Value
from einloom._ops.shapes import rename, stack
from einloom._storage.dtypes import as_dtype
from einloom._tensor.devices import from_gpu, placed
from einloom._tensor.values.axes import as_names
from einloom._tensor.values.bare import BareTensor, NamesArgument
from einloom._tensor.values.dynamic import DynamicExtent
from einloom._tensor.values.operands import as_bare, as_type, copied, promoted, shape_error, to_array


def converted(data: Any, names: NamesArgument, dtype: Any, device: str | None) -> Value:
    wanted = None if dtype is None else as_dtype(dtype)
    if _holds_tensors(data):
        source = _stacked(data) if isinstance(data, list | tuple) else as_bare(data)
    elif (resident := from_gpu(data)) is not None:
        source = BareTensor(resident)
    else:
        array = to_array(data, wanted)
        return placed(copied(array, as_names("tensor", names, array.shape)), device)
    value = source._value if wanted is None else as_type(source, wanted)
    value_names = value.names if names is None else as_names("tensor", names, value.shape)
    if value.scope is None and value.stored().on_host:
        return placed(copied(value.stored().view(), value_names), device)
    if value.scope is None and value.stored().encoding:  # it becomes plain floats there too
        return placed(copied(value.stored().view(), value_names), device or value.stored().memory.name)
    return placed(rename(value, value_names), device)


def _holds_tensors(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(_holds_tensors(item) for item in data if not isinstance(item, int | float))
    return isinstance(data, BareTensor | DynamicExtent)


def _stacked(items: Sequence[Any]) -> BareTensor:
    rows = promoted(_stacked(item) if isinstance(item, list | tuple) else item for item in items)
    if len({(row.shape, row.names) for row in rows}) > 1:
        raise shape_error(f"tensor: the items differ in their axes: {[row.type for row in rows]}")
    return BareTensor(stack(rows))
