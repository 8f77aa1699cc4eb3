"""The dtypes and how they combine."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from einloom._errors import DTypeError, caller_location, located

DType = np.dtype[Any]
Array = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BYTE = UINT8  # as raw memory

ALL = BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64
SIGNED = frozenset({INT8, INT16, INT32, INT64})
UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
INTEGERS = SIGNED | UNSIGNED
HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
_SUPPORTED = {dtype: dtype for dtype in ALL}


def as_dtype(dtype: Any) -> DType:
    """The supported dtype that a NumPy dtype, scalar type or string stands for."""
    if dtype is float:
        return FLOAT32
    try:
        resolved: DType = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError):
        resolved = np.dtype(object)
    if dtype is not None and resolved in _SUPPORTED:
        return _SUPPORTED[resolved]
    message = f"dtype {dtype!s} is not supported; convert to one of {', '.join(map(str, ALL))}"
    raise DTypeError(located(message, caller_location()))


def promote(a: DType, b: DType) -> DType:
    """The dtype of a result, as in the array API standard. As in JAX, an integer never widens a float."""
    if a == b or b == BOOL:
        return a
    if a == BOOL:
        return b
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    for candidate in (a, b, INT16, INT32, INT64, FLOAT32):
        if all(own == candidate or widens(own, candidate) for own in (a, b)):
            return candidate
    raise DTypeError(located(f"no integer dtype holds both {a} and {b}; convert one with astype", caller_location()))


def arithmetic(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is carried out."""
    return FLOAT32 if dtype in HALVES else dtype


def floating(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else FLOAT32


def widens(source: DType, target: DType) -> bool:
    """Whether converting loses nothing and keeps the kind of number."""
    same_kind = {source, target} <= FLOATS or {source, target} <= INTEGERS
    drops_sign = source in SIGNED and target in UNSIGNED
    return same_kind and not drops_sign and source.itemsize < target.itemsize


def integer_range(dtype: DType) -> range:
    limits = np.iinfo(dtype)
    return range(int(limits.min), int(limits.max) + 1)


def float_limits(dtype: DType) -> np.finfo[Any]:
    """`np.finfo`, for bfloat16 too."""
    limits: np.finfo[Any] = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return limits


def converts_within_kind(source: DType, target: DType) -> bool:
    """Whether no float becomes an integer, and no number a boolean."""
    return {source, target} <= INTEGERS or np.can_cast(source, arithmetic(target), "same_kind")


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
            wide, held = array.astype(FLOAT64), integer_range(dtype)
            low, high = float(held.start), float(held.stop)  # both exact, as the largest integer would not be
            inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype)
            return np.where(wide >= high, dtype.type(held[-1]), np.where(wide <= low, dtype.type(held[0]), inside))
        if dtype == BFLOAT16 or (array.dtype in HALVES and array.dtype != dtype):
            array = array if array.dtype == dtype else array.astype(FLOAT32)
        return array.astype(dtype, copy=False)
