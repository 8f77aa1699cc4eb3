"""Constructors."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np

from einloom._backends.registry import device_of
from einloom._integers import ceil_div
from einloom._ir import extents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.shapes import broadcast, iota
from einloom._storage.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, as_dtype, promote
from einloom._tensor.devices import placed
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.tensor import tensor as tensor  # pickles from the first release name it here
from einloom._tensor.values.alignment import fit, require_alike
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.axes import as_names, as_shape
from einloom._tensor.values.bare import NamesArgument, Operand
from einloom._tensor.values.dynamic import as_extent, is_extent
from einloom._tensor.values.operands import as_bare, as_type, dtype_error, index_value, shape_error, value_of


@explains_keywords
def full(
    shape: Any, fill_value: Operand, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None
) -> Tensor:
    value = value_of(fill_value) if dtype is None else as_type(fill_value, as_dtype(dtype))
    extents_ = as_shape("full", shape)
    # Placed while it is one element, so that the device does the filling.
    return Tensor(
        fit("full", placed(value, device), TensorType(value.dtype, extents_, as_names("full", names, extents_)))
    )


@explains_keywords
def zeros(shape: Any, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None) -> Tensor:
    return full(shape, 0, FLOAT32 if dtype is None else dtype, names=names, device=device)


@explains_keywords
def ones(shape: Any, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None) -> Tensor:
    return full(shape, 1, FLOAT32 if dtype is None else dtype, names=names, device=device)


@explains_keywords
def empty(shape: Any, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None) -> Tensor:
    """Zeros, since nothing can fill a tensor in afterwards."""
    return zeros(shape, dtype, names=names, device=device)


def full_like(
    x: Operand, fill_value: Operand, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None
) -> Tensor:
    like = value_of(x)
    return full(
        like.shape,
        fill_value,
        like.dtype if dtype is None else dtype,
        names=names or like.names,
        device=device_of(like.storage).name if device is None else device,
    )


def zeros_like(x: Operand, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None) -> Tensor:
    return full_like(x, 0, dtype, names=names, device=device)


def ones_like(x: Operand, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None) -> Tensor:
    return full_like(x, 1, dtype, names=names, device=device)


def empty_like(x: Operand, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None) -> Tensor:
    return zeros_like(x, dtype, names=names, device=device)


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
    start, stop, step = map(_as_number, (start, stop, step))
    if step == 0:
        raise argument_error("arange: the step must not be zero")
    if all(map(is_extent, (start, stop, step))):
        start, stop, step = as_extent(start), as_extent(stop), step.__index__()
        count = extents.maximum(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)
        exact, default = INT64, INT64
    else:
        start, stop, step = float(start), float(stop), float(step)
        if not math.isfinite((stop - start) / step):
            raise argument_error(f"arange: cannot count from {start} to {stop} in steps of {step}")
        count = max(math.ceil((stop - start) / step), 0)
        exact, default = FLOAT64, FLOAT32
    value = ew.cast(iota((count,), 0, as_names("arange", names, (count,))), exact)
    value = value if step == 1 else ew.multiply(value, step)
    value = value if start == 0 else ew.add(value, start)
    return Tensor(placed(ew.cast(value, default if dtype is None else as_dtype(dtype)), device))


def _as_number(x: Any) -> Any:
    if isinstance(x, Tensor | np.ndarray) and x.size == 1:
        return x.item()
    if isinstance(x, Tensor | np.ndarray) or (not hasattr(x, "__float__") and not is_extent(x)):
        raise dtype_error(f"arange: start, stop and step must be numbers, but one is {x!r}")
    return x


@explains_keywords
def linspace(
    start: Operand,
    stop: Operand,
    num: int,
    *,
    endpoint: bool = True,
    dtype: Any = None,
    names: NamesArgument = None,
    device: str | None = None,
) -> Tensor:
    """`num` evenly spaced numbers. `start` and `stop` may be scalar tensors, and are met exactly."""
    ends, shape = [as_bare(start), as_bare(stop)], as_shape("linspace", (num,))
    for end in ends:
        if end._value.rank:
            raise shape_error(f"linspace: start and stop must be scalars, but one is {end._value.type}")
    strong = [end.dtype for end in ends if end._exact is None and end.dtype in FLOATS]
    result = reduce(promote, strong or [FLOAT32]) if dtype is None else as_dtype(dtype)
    position = ew.cast(iota(shape, 0, as_names("linspace", names, shape)), FLOAT64)
    first, last = [fit("linspace", as_type(end, FLOAT64), position.type) for end in ends]
    steps = ew.lift(extents.maximum(shape[0] - 1 if endpoint else shape[0], 1), position.type)
    value = ew.add(ew.multiply(position, ew.divide(ew.subtract(last, first), steps)), first)
    value = ew.select(ew.equal(position, 0), first, ew.select(ew.equal(position, steps), last, value))
    return Tensor(placed(ew.cast(value if result in FLOATS else ew.floor(value), result), device))


def meshgrid(*arrays: Operand, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector, repeated along the axes of the others. With "xy" the first two axes change places."""
    if indexing not in ("xy", "ij"):
        raise argument_error(f'meshgrid: indexing must be "xy" or "ij", not {indexing!r}')
    vectors = list(map(value_of, arrays))
    for vector in vectors:
        if vector.rank != 1:
            raise shape_error(f"meshgrid needs tensors with one axis, but got {vector.type}")
    require_alike("meshgrid", vectors)
    order = list(range(len(vectors)))
    if indexing == "xy":
        order[:2] = reversed(order[:2])
    shape = tuple(vectors[i].shape[0] for i in order)
    names = as_names("meshgrid", [name for i in order for name in vectors[i].names or ()] or None, shape)
    return tuple(Tensor(broadcast(vector, shape, [axis], names)) for vector, axis in zip(vectors, order))


@explains_keywords
def tril(x: Operand, k: int = 0) -> Tensor:
    """Zeros above the `k`-th diagonal of the last two axes."""
    value = value_of(x)
    return Tensor(ew.select(ew.less_equal(*_diagonals("tril", value, k)), value, 0))


@explains_keywords
def triu(x: Operand, k: int = 0) -> Tensor:
    """Zeros below the `k`-th diagonal of the last two axes."""
    value = value_of(x)
    return Tensor(ew.select(ew.less(*_diagonals("triu", value, k)), 0, value))


def _diagonals(operation: str, x: Value, k: Operand) -> tuple[Value, Value]:
    """The diagonal on which each element lies, and `k` in the same shape."""
    if x.rank < 2:
        raise shape_error(f"{operation} needs at least two axes, but got {x.type}")
    if (chosen := index_value(operation, k)).rank:
        raise shape_error(f"{operation}: k must be one integer, not {chosen.type}")
    own = ew.subtract(iota(x.shape, x.rank - 1, x.names), iota(x.shape, x.rank - 2, x.names))
    return own, fit(operation, chosen, own.type)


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
