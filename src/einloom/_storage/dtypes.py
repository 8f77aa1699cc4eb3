"""The seven dtypes and how they combine."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from einloom._errors import DTypeError

DType = np.dtype[Any]
Array = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BYTE: DType = np.dtype(np.uint8)  # for raw memory; no tensor has it

_RANKS = {BOOL: 0, INT32: 1, INT64: 2, FLOAT16: 3, BFLOAT16: 3, FLOAT32: 4, FLOAT64: 5}
ALL = tuple(_RANKS)
INTEGERS = frozenset({INT32, INT64})
HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}


def as_dtype(dtype: Any) -> DType:
    """The supported dtype that a NumPy dtype, scalar type or string stands for."""
    if dtype is float:
        return FLOAT32
    try:
        resolved: DType = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError):
        resolved = np.dtype(object)
    for supported in ALL:
        if dtype is not None and resolved == supported:
            return supported
    raise DTypeError(f"dtype {dtype!s} is not supported; convert to one of {', '.join(map(str, ALL))}")


def promote(a: DType, b: DType) -> DType:
    """The dtype of a result, as in JAX: an integer never widens a float."""
    if a == b:
        return a
    if _RANKS[a] == _RANKS[b]:
        return FLOAT32
    return a if _RANKS[a] > _RANKS[b] else b


def arithmetic(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is carried out."""
    return FLOAT32 if dtype in HALVES else dtype


def floating(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else FLOAT32


def widens(source: DType, target: DType) -> bool:
    """Whether converting loses nothing and keeps the kind of number."""
    same_kind = {source, target} <= FLOATS or {source, target} <= INTEGERS
    return same_kind and _RANKS[source] < _RANKS[target]


def extreme(dtype: DType, *, highest: bool) -> bool | int | float:
    if dtype == BOOL:
        return highest
    if dtype in INTEGERS:
        return int(np.iinfo(dtype).max if highest else np.iinfo(dtype).min)
    return np.inf if highest else -np.inf


def convert(array: Array, dtype: DType) -> Array:
    """`astype`, with what C leaves undefined pinned down: floats saturate into integers, and NaN becomes 0."""
    with np.errstate(all="ignore"):
        if array.dtype in FLOATS and dtype in INTEGERS:
            wide, limits = array.astype(FLOAT64), np.iinfo(dtype)
            inside = np.where(np.abs(wide) < -float(limits.min), wide, 0).astype(dtype)
            return np.where(wide >= -float(limits.min), limits.max, np.where(wide <= limits.min, limits.min, inside))
        if dtype == BFLOAT16 or (array.dtype in HALVES and array.dtype != dtype):
            array = array if array.dtype == dtype else array.astype(FLOAT32)
        return array.astype(dtype, copy=False)
