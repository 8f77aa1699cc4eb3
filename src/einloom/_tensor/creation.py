"""Constructors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from einloom._backends.registry import device_of
from einloom._errors import ArgumentError
from einloom._integers import ceil_div
from einloom._ir import extents
from einloom._ir.types import TensorType
from einloom._ops import elementwise as ew
from einloom._ops.shapes import iota
from einloom._storage.dtypes import FLOAT32, FLOAT64, INT64, as_dtype
from einloom._tensor.devices import placed
from einloom._tensor.tensor import Tensor
from einloom._tensor.tensor import tensor as tensor  # pickles from the first release name it here
from einloom._tensor.values.bare import NamesArgument, Operand
from einloom._tensor.values.dynamic import as_extent, is_extent
from einloom._tensor.values.operands import (
    as_names,
    as_shape,
    as_type,
    fit,
    value_of,
)


def full(
    shape: Any, fill_value: Operand, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None
) -> Tensor:
    value = value_of(fill_value) if dtype is None else as_type(fill_value, as_dtype(dtype))
    extents_ = as_shape("full", shape)
    # Placed while it is one element, so that the device does the filling.
    return Tensor(
        fit("full", placed(value, device), TensorType(value.dtype, extents_, as_names("full", names, extents_)))
    )


def zeros(shape: Any, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None) -> Tensor:
    return full(shape, 0, FLOAT32 if dtype is None else dtype, names=names, device=device)


def ones(shape: Any, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None) -> Tensor:
    return full(shape, 1, FLOAT32 if dtype is None else dtype, names=names, device=device)


def _full_like(x: Operand, fill_value: int, dtype: Any, names: NamesArgument) -> Tensor:
    like = value_of(x)
    return full(
        like.shape,
        fill_value,
        like.dtype if dtype is None else dtype,
        names=names or like.names,
        device=device_of(like.storage).name,
    )


def zeros_like(x: Operand, dtype: Any = None, *, names: NamesArgument = None) -> Tensor:
    return _full_like(x, 0, dtype, names)


def ones_like(x: Operand, dtype: Any = None, *, names: NamesArgument = None) -> Tensor:
    return _full_like(x, 1, dtype, names)


def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    names: NamesArgument = None,
    device: str | None = None,
) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = [x.item() if isinstance(x, Tensor | np.ndarray) else x for x in (start, stop, step)]
    if step == 0:
        raise ArgumentError("arange: the step must not be zero")
    if all(map(is_extent, (start, stop, step))):
        start, stop, step = as_extent(start), as_extent(stop), step.__index__()
        count = extents.maximum(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)
        exact, default = INT64, INT64
    else:
        start, stop, step = float(start), float(stop), float(step)
        if not math.isfinite((stop - start) / step):
            raise ArgumentError(f"arange: cannot count from {start} to {stop} in steps of {step}")
        count = max(math.ceil((stop - start) / step), 0)
        exact, default = FLOAT64, FLOAT32
    value = ew.cast(iota((count,), 0, as_names("arange", names, (count,))), exact)
    value = value if step == 1 else ew.multiply(value, step)
    value = value if start == 0 else ew.add(value, start)
    return Tensor(placed(ew.cast(value, default if dtype is None else as_dtype(dtype)), device))


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = None,
    *,
    names: NamesArgument = None,
    device: str | None = None,
) -> Tensor:
    shape = as_shape("eye", (N, N if M is None else M))
    rows, columns = [iota(shape, axis, as_names("eye", names, shape)) for axis in (0, 1)]
    diagonal = ew.equal(ew.add(rows, as_extent(k)), columns)
    return Tensor(placed(ew.cast(diagonal, FLOAT32 if dtype is None else as_dtype(dtype)), device))
