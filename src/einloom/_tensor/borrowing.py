"""Passing memory between arrays and tensors without a copy, for callers that vouch for how it is used."""

from __future__ import annotations

from collections.abc import Callable

from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._storage.dtypes import Array, as_dtype
from einloom._storage.storage import Storage
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.axes import as_names
from einloom._tensor.values.bare import NamesArgument


def adopt(array: Array, names: NamesArgument = None, release: Callable[[], None] | None = None) -> Tensor:
    """A tensor over `array` itself, which must never change. `release` is called once it is no longer read."""
    type_ = TensorType(as_dtype(array.dtype), array.shape, as_names("tensor", names, array.shape))
    return Tensor(Value(type_, None, Storage(array, pager=release)))


def borrowed(tensor: Tensor) -> Array:
    """The values, valid until the tensor is donated. After `.numpy()`, donating it would have to copy it."""
    if tensor._value.scope is not None:
        return tensor.numpy()  # which explains that a traced tensor has no values
    return tensor._value.stored().peek()
