"""MLX's arrays: their dtypes, and passing them from and to NumPy."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import numpy as np

from einloom._storage.dtypes import (
    ALL,
    BFLOAT16,
    BOOL,
    FLOAT64,
    Array,
    DType,
    convert,
)

Lazy = Any  # an mx.array

# A GPU that lacks float64 can still hold its bits.
DTYPES = {dtype: getattr(mx, "bool_" if dtype == BOOL else dtype.name) for dtype in ALL} | {FLOAT64: mx.int64}
_CARRIERS: dict[DType, DType] = {BFLOAT16: np.dtype(np.uint16), FLOAT64: np.dtype(np.int64)}


def from_numpy(array: Array) -> Lazy:
    plain = mx.array(np.require(array, requirements=("C", "A")).view(_CARRIERS.get(array.dtype) or array.dtype))
    return plain.reshape(-1).view(mx.bfloat16).reshape(array.shape) if array.dtype == BFLOAT16 else plain


def to_numpy(x: Lazy, dtype: DType) -> Array:
    return np.array(x.reshape(-1).view(mx.uint16) if dtype == BFLOAT16 else x).view(dtype).reshape(x.shape)


def constant(array: Array) -> Lazy:
    """mx.compile would print a scalar into its kernel's source, with too few digits, so none is ever made."""
    return from_numpy(array.reshape(array.shape or (1,))).reshape(array.shape)


def number(value: float, dtype: DType) -> Lazy:
    return constant(convert(np.asarray(value), dtype))
