"""Questions about dtypes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, FLOATS, INTEGERS, SIGNED, UNSIGNED, DType, as_dtype
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.bare import BareTensor
from einloom._tensor.values.operands import as_bare, common_dtype, dtype_error

_KINDS: dict[str, frozenset[DType]] = {
    "bool": frozenset({BOOL}),
    "signed integer": SIGNED,
    "unsigned integer": UNSIGNED,
    "integral": INTEGERS,
    "real floating": FLOATS,
    "complex floating": frozenset(),
    "numeric": INTEGERS | FLOATS,
}


@dataclass(frozen=True)
class FloatLimits:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's and PyTorch's name for `smallest_normal`."""
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerLimits:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Any, /) -> FloatLimits:
    """Of a float dtype, or of a tensor's."""
    dtype = _dtype_of(type)
    if dtype not in FLOATS:
        raise dtype_error(f"finfo is for floats, not {dtype}; for integers use el.iinfo")
    limits = dtypes.float_limits(dtype)
    eps, largest, smallest_normal = map(float, (limits.eps, limits.max, limits.smallest_normal))
    return FloatLimits(limits.bits, eps, largest, -largest, smallest_normal, dtype)


def iinfo(type: Any, /) -> IntegerLimits:
    """Of an integer dtype, or of a tensor's."""
    dtype = _dtype_of(type)
    if dtype not in INTEGERS:
        raise dtype_error(f"iinfo is for integers, not {dtype}; for floats use el.finfo")
    limits = np.iinfo(dtype)
    return IntegerLimits(limits.bits, int(limits.max), int(limits.min), dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """`kind` is a dtype, one of the standard's kinds such as "real floating", or a tuple of those."""
    kinds = kind if isinstance(kind, tuple) else [kind]
    return as_dtype(dtype) in {member for one in kinds for member in _members(one)}


def _members(kind: Any) -> frozenset[DType]:
    if isinstance(kind, str) and kind in _KINDS:
        return _KINDS[kind]
    if isinstance(kind, str) and kind not in map(str, dtypes.ALL):
        raise argument_error(f"isdtype: {kind!r} is neither a dtype nor one of the kinds {list(_KINDS)}")
    return frozenset({as_dtype(kind)})


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether `to` is the same kind of number, and holds every value."""
    source, target = _dtype_of(from_), as_dtype(to)
    return source == target or dtypes.widens(source, target)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype in which tensors of these dtypes, and Python numbers, are combined."""
    if not arrays_and_dtypes:
        raise argument_error("result_type needs at least one tensor or dtype")
    operands = list(map(_standing_for, arrays_and_dtypes))
    if all(operand._exact for operand in operands):
        operands = [BareTensor(operand._value) for operand in operands]
    return common_dtype(operands)


def _standing_for(given: Any) -> BareTensor:
    if isinstance(given, BareTensor | int | float):
        return as_bare(given)
    return BareTensor(Value(TensorType(_dtype_of(given), ())))


def _dtype_of(given: Any) -> DType:
    return as_dtype(given.dtype if isinstance(given, BareTensor | np.ndarray | np.generic) else given)
