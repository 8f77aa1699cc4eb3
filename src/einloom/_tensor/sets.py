"""Functions whose result's shape depends on the data. They run at once on the host, and cannot be traced."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from einloom._backends.registry import device_of
from einloom._ir.types import Names
from einloom._ir.value import Value, constant
from einloom._storage import dtypes
from einloom._storage.dtypes import INT64, Array, DType
from einloom._tensor.devices import placed
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.arguments import deciding_shape
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import shape_error, value_of


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def nonzero(x: Operand) -> tuple[Tensor, ...]:
    """The positions of the elements that are not zero, in row-major order: a vector for each axis."""
    value = value_of(x)
    if not value.rank:
        raise shape_error("nonzero needs at least one axis, but got a scalar")
    way_out = "keep the shape: select with el.where, count with el.count_nonzero, or take the first with el.top_k"
    return tuple(_beside(value, positions, INT64) for positions in np.nonzero(_comparable("nonzero", value, way_out)))


def unique_values(x: Operand) -> Tensor:
    """In ascending order. The two zeros are one value, and each NaN is one of its own."""
    value = value_of(x)
    # Asked for the values alone, NumPy does not promise to sort them.
    return _beside(value, np.sort(np.unique(_elements("unique_values", value), equal_nan=False)), value.dtype)


def unique_counts(x: Operand) -> UniqueCounts:
    """The `unique_values`, and how often each occurs."""
    value = value_of(x)
    values, counts = np.unique(_elements("unique_counts", value), return_counts=True, equal_nan=False)
    return UniqueCounts(_beside(value, values, value.dtype), _beside(value, counts, INT64))


def unique_inverse(x: Operand) -> UniqueInverse:
    """The `unique_values`, and where each element of `x` is among them."""
    found = _unique_all("unique_inverse", value_of(x))
    return UniqueInverse(found.values, found.inverse_indices)


def unique_all(x: Operand) -> UniqueAll:
    """Also where each value first occurs in the flattened `x`."""
    return _unique_all("unique_all", value_of(x))


def _unique_all(operation: str, x: Value) -> UniqueAll:
    elements = _elements(operation, x)
    values, firsts, places, counts = np.unique(
        elements, return_index=True, return_inverse=True, return_counts=True, equal_nan=False
    )
    inverse = _beside(x, places.reshape(elements.shape), INT64, x.names)
    return UniqueAll(_beside(x, values, x.dtype), _beside(x, firsts, INT64), inverse, _beside(x, counts, INT64))


def _elements(operation: str, x: Value) -> Array:
    return _comparable(operation, x, "keep the shape: after el.sort, el.diff is not zero where a new value starts")


def _comparable(operation: str, x: Value, way_out: str) -> Array:
    return deciding_shape(operation, x, way_out).astype(dtypes.arithmetic(x.dtype), copy=False)


def _beside(source: Value, array: Array, dtype: DType, names: Names = None) -> Tensor:
    """On the device of `source`."""
    return Tensor(placed(constant(array.astype(dtype, order="C"), names), device_of(source.storage).name))
