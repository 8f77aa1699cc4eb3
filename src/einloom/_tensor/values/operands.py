"""From what users pass to IR values: their conversion, and the dtype in which they meet."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from einloom._backends import dlpack
from einloom._errors import DTypeError, ShapeError, TraceError, caller_location, located
from einloom._ir.builder import emit_one
from einloom._ir.extents import Polynomial
from einloom._ir.types import Names, TensorType, describe_axes
from einloom._ir.value import Value, constant, scalar
from einloom._ops.elementwise import CheckIndex, cast, minimum
from einloom._ops.shapes import ExtentValue
from einloom._storage import dtypes
from einloom._storage.allocation import allocate
from einloom._storage.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, UINT64, Array, DType
from einloom._storage.storage import Storage
from einloom._tensor.values.bare import BareTensor, Operand, is_data
from einloom._tensor.values.dynamic import DynamicExtent, as_extent

_FOR_PYTHON_NUMBERS = {FLOAT64: FLOAT32, UINT64: INT64}  # from what NumPy makes of them


def shape_error(message: str) -> ShapeError:
    return ShapeError(located(message, caller_location()))


def dtype_error(message: str) -> DTypeError:
    return DTypeError(located(message, caller_location()))


def show(x: Value | TensorType, label: str = "") -> str:
    return label + describe_axes(x.type if isinstance(x, Value) else x)


def is_operand(x: object) -> bool:
    return is_data(x) or isinstance(x, DynamicExtent)


def to_array(data: Any, dtype: DType | None = None) -> Array:
    """`data` in NumPy, copied only if need be. Python floats become float32 unless `dtype` says otherwise."""
    array = _in_numpy(data)
    if array.dtype.kind in "OSU":
        raise dtype_error(f"expected a tensor, an array or numbers within 64 bits, but got {type(data).__name__}")
    if dtype is None:
        own = dtypes.as_dtype(array.dtype)
        dtype = _FOR_PYTHON_NUMBERS[own] if own in _FOR_PYTHON_NUMBERS and _only_python(data) else own
    elif array.dtype.kind not in "biuf" and array.dtype not in FLOATS:
        raise dtype_error(f"cannot convert {array.dtype} to {dtype}")
    if dtype in INTEGERS and array.dtype != dtype and _only_python(data):
        array = _fitting_integers(data, array, dtype)
    return dtypes.convert(array, dtype)


def _in_numpy(data: Any) -> Array:
    try:
        is_foreign = not isinstance(data, BareTensor) and dlpack.location_of(data)
        return _foreign_array(data) if is_foreign else np.asarray(data)
    except ValueError as error:
        raise shape_error(f"cannot make a tensor of this {type(data).__name__}: {error}") from None
    except TraceError:
        if not isinstance(data, list | tuple):
            raise
        message = f"this {type(data).__name__} holds traced tensors; join them first, with el.stack or el.tensor"
        raise TraceError(located(message, caller_location())) from None


def _fitting_integers(data: Any, array: Array, dtype: DType) -> Array:
    """`array`, which NumPy made of Python numbers, unless an integer among them is outside `dtype`."""
    if array.dtype == FLOAT64 and (array >= 2.0**63).any():
        # NumPy rounds integers to floats if only some of them need uint64.
        exact = np.asarray(data, object)
        array = exact if all(isinstance(number, int) for number in exact.flat) else array
    if array.dtype.kind in "iuO" and array.size:
        for extreme in (array.min(), array.max()):
            _require_fit(int(extreme), dtype, "give a dtype that holds it")
    return array


def _require_fit(number: int, dtype: DType, way_out: str) -> None:
    if number not in dtypes.integer_range(dtype):
        raise dtype_error(f"the integer {number} does not fit in {dtype}; {way_out}")


def _foreign_array(data: Any) -> Array:
    if hasattr(data, "__array__"):
        with suppress(TypeError, RuntimeError, ValueError):  # as for bfloat16, which only DLPack can describe
            return np.asarray(data)
    if (device := dlpack.location_of(data)) != (dlpack.HOST, 0):
        raise dtype_error(f"this {type(data).__name__} lies on DLPack's device {device}; pass it through el.tensor")
    return dlpack.described(data)


def _only_python(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return type(data) in (bool, int, float, list, tuple, range)


def copied(array: Array, names: Names = None) -> Value:
    copy = allocate(array.shape, array.dtype)
    copy[...] = array
    return Value(TensorType(array.dtype, array.shape, names), None, Storage(copy, exclusive=True))


def weak(exact: Value) -> BareTensor:
    """The tensor for values that came from Python numbers."""
    if exact.dtype == BOOL:
        return BareTensor(exact)
    if exact.dtype == FLOAT64 and exact.scope is None:
        return BareTensor(constant(dtypes.convert(exact.stored().read(), FLOAT32), exact.names), exact)
    return BareTensor(cast(exact, FLOAT32) if exact.dtype == FLOAT64 else exact, exact)


def python_number(number: bool | int | float) -> Array:
    """Only an integer that int64 cannot hold is uint64."""
    if isinstance(number, bool):
        return np.asarray(number, BOOL)
    if not isinstance(number, int):
        return np.asarray(number, FLOAT64)
    if not -(2**63) <= number < 2**64:
        raise dtype_error(f"the integer {number} does not fit in int64; write it as a float")
    return np.asarray(number, INT64 if number < 2**63 else UINT64)


class _Listed(BareTensor):
    """A list of Python floats counts as float32, but is not rounded to that on its way to another dtype."""

    __slots__ = ("items",)

    def __init__(self, items: Sequence[Any]) -> None:
        super().__init__(copied(to_array(items)))
        self.items = items


def as_bare(x: Operand) -> BareTensor:
    if isinstance(x, BareTensor):
        return x
    if isinstance(x, int | float) and not isinstance(x, np.generic):
        return weak(constant(python_number(x)))
    if isinstance(x, DynamicExtent | Polynomial):
        return weak(emit_one(ExtentValue(as_extent(x))))
    if isinstance(x, list | tuple):
        return _Listed(x)
    # A copy, since the result may be a view and the caller may change the array afterwards.
    return BareTensor(copied(to_array(x)))


def value_of(x: Operand) -> Value:
    return as_bare(x)._value


def values_of(*operands: Operand) -> list[Value]:
    """Each in its own dtype, except that Python's floats keep their 64 bits beside a float64 operand."""
    tensors = list(map(as_bare, operands))
    is_wide = any(x.dtype == FLOAT64 for x in tensors)
    from_python = [x.dtype == FLOAT32 and (x._exact is not None or isinstance(x, _Listed)) for x in tensors]
    return [as_type(x, FLOAT64) if is_wide and own else x._value for x, own in zip(tensors, from_python)]


def float_value(x: Operand) -> Value:
    value = value_of(x)
    return cast(value, dtypes.floating(value.dtype))


def index_value(operation: str, x: Operand) -> Value:
    """Integers of any width, as int64."""
    if not isinstance(x, BareTensor | DynamicExtent | Polynomial):
        array = _in_numpy(x)
        if array.dtype.kind in "iu" or (array.size == 0 and isinstance(x, list | tuple)):
            x = np.minimum(array, np.uint64(2**63 - 1)) if array.dtype == np.uint64 else array
            x = x.astype(INT64)
    value = value_of(x)
    if value.dtype not in INTEGERS:
        way_out = "select with el.where" if value.dtype == BOOL else "convert them with astype"
        raise dtype_error(f"{operation} needs integers, but got {value.type}; {way_out}")
    if value.dtype == UINT64:  # a huge index must not wrap to one that counts from the end
        value = minimum(value, 2**63 - 1)
    return cast(value, INT64)


def label_value(operation: str, x: Operand) -> Value:
    """Integers that only have to stay distinct, such as hashes, as int64. The upper half of uint64 wraps."""
    is_wide = getattr(x, "dtype", None) == UINT64
    return cast(value_of(x), INT64) if is_wide else index_value(operation, x)


def as_type(x: Operand, dtype: DType) -> Value:
    """`x` in `dtype`. A Python number is converted from its exact value, and must fit."""
    tensor = as_bare(x)
    exact = tensor._exact
    if isinstance(tensor, _Listed) and tensor.dtype == FLOAT32 and dtype != FLOAT32:
        return copied(to_array(tensor.items, dtype))
    if exact is None:
        return cast(tensor._value, dtype)
    may_not_fit = exact.dtype != dtype and exact.dtype in INTEGERS and dtype in INTEGERS
    if exact.scope is None and not exact.shape:
        number = exact.stored().read()
        if may_not_fit:
            _require_fit(int(number), dtype, "convert the tensor to a dtype that holds it first")
        return scalar(number, dtype)
    if may_not_fit:
        if exact.dtype == UINT64:
            raise dtype_error(
                f"an integer of 2**63 or more does not fit in {dtype}; convert the tensor to uint64 first"
            )
        held = dtypes.integer_range(dtype)
        exact = emit_one(CheckIndex(held[0], min(held[-1], 2**63 - 1), 0, dtype.name), exact)
    return cast(exact, dtype)


def _known_to_fit(tensor: BareTensor, dtype: DType) -> bool:
    """False for a Python integer that is outside the integer `dtype`, or whose value is not known yet."""
    exact = tensor._exact
    if exact is None:
        return True
    return exact.scope is None and not exact.shape and int(exact.stored().read()) in dtypes.integer_range(dtype)


def common_dtype(tensors: Sequence[BareTensor], *, floating: bool = False) -> DType:
    """JAX's promotion. If all are Python numbers, it is the 64-bit dtype that keeps them exact."""
    strong = [t.dtype for t in tensors if t._exact is None]
    floating = floating or any(t.dtype in FLOATS for t in tensors)
    if not strong:
        return FLOAT64 if floating else INT64
    if floating:
        return reduce(dtypes.promote, [dtype for dtype in strong if dtype in FLOATS] or [FLOAT32])
    dtype = reduce(dtypes.promote, strong)
    return INT64 if dtype == BOOL and len(strong) < len(tensors) else dtype


def comparable_dtype(tensors: Sequence[BareTensor]) -> DType:
    """The common dtype, or int64 if a Python integer may not fit it: `ids != -100` has an answer for unsigned ids."""
    dtype = common_dtype(tensors)
    must_widen = dtypes.widens(dtype, INT64) and not all(_known_to_fit(t, dtype) for t in tensors)
    return INT64 if must_widen else dtype


def promoted(operands: Iterable[Operand]) -> list[Value]:
    """The operands in one dtype, for operations whose result is never a Python number."""
    tensors = [as_bare(x) for x in operands]
    tensors = [BareTensor(t._value) for t in tensors] if all(t._exact for t in tensors) else tensors
    dtype = common_dtype(tensors)
    return [as_type(t, dtype) for t in tensors]
