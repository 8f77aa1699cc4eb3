"""From random bits to integers between two bounds, over any range that a dtype holds."""

from __future__ import annotations

import numpy as np

from einloom._ir.builder import emit_one
from einloom._ir.value import Value, scalar
from einloom._ops import elementwise as ew
from einloom._storage.dtypes import INT64, INTEGERS, UINT64, DType, integer_range
from einloom._tensor.values.alignment import fit
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import dtype_error, value_of

_OPERATION = "random.randint"
_LARGEST = 2**63 - 1  # that a check can see


def integer_value(operation: str, x: Operand) -> Value:
    """In its own dtype, so that the upper half of uint64 is kept."""
    value = value_of(x)
    if value.dtype not in INTEGERS:
        raise dtype_error(f"{operation} needs integers, but got {value.type}; convert them with astype")
    return value


def between(low: Operand, high: Operand, dtype: DType, upper: Value, lower: Value) -> Value:
    """Integers from `low` to `high - 1`. `upper` and `lower` are the two words of a uniform fraction."""
    if isinstance(low, int | np.integer) and isinstance(high, int | np.integer) and int(low) >= int(high):
        raise argument_error(f"{_OPERATION}: low={low} must be below high={high}")
    bounds = _bound("low", low, dtype, past=0), _bound("high", high, dtype, past=1)
    first, last = (fit(_OPERATION, bound, upper.type) for bound in bounds)
    count = ew.add(ew.cast(ew.subtract(last, first), UINT64), 1)  # 0 stands for all 2**64
    width = ew.select(ew.less(last, first), ew.minimum(ew.cast(count, INT64), 0), 1)
    one = emit_one(ew.CheckIndex(1, _LARGEST, 0, f"high - low in {_OPERATION}"), width)
    count = ew.multiply(count, ew.cast(one, UINT64))  # a check runs only if its result is used
    offset = ew.select(ew.equal(count, 0), upper, _scaled_fraction(count, upper, lower))
    return ew.cast(ew.add(ew.cast(first, UINT64), offset), dtype)


def _bound(name: str, given: Operand, dtype: DType, past: int) -> Value:
    """`given - past`, which `dtype` must hold, as int64 unless that is too narrow."""
    held, wide = integer_range(dtype), UINT64 if dtype == UINT64 else INT64
    lowest, highest = held[0] + past, held[-1] + past
    if isinstance(given, int | np.integer):
        if not lowest <= int(given) <= highest:
            message = f"{_OPERATION}: {name}={given} is out of range for {dtype}; give another dtype="
            raise argument_error(message)
        return scalar(int(given) - past, wide)
    value = integer_value(_OPERATION, given)
    seen = ew.cast(value, INT64)
    if value.dtype == UINT64:  # its upper half looks negative, so the part of it that `dtype` holds is let through
        fits = ew.less_equal(value, min(highest, 2**64 - 1))
        seen, lowest = ew.select(fits, ew.cast(ew.minimum(value, _LARGEST), INT64), seen), max(lowest, 0)
    check = ew.CheckIndex(lowest, min(highest, _LARGEST), 0, f"{name} in {_OPERATION} of {dtype}")
    unseen = ew.subtract(ew.cast(value, wide), ew.cast(seen, wide))
    return ew.subtract(ew.add(ew.cast(emit_one(check, seen), wide), unseen), past)


def _scaled_fraction(count: Value, upper: Value, lower: Value) -> Value:
    """`count` times a fraction of 128 bits, rounded down. No result's chance is off by more than 2**-64 of itself."""
    middle = ew.multiply(count, upper)
    carries = ew.less(ew.add(middle, _upper_product(count, lower)), middle)
    return ew.add(_upper_product(count, upper), ew.cast(carries, UINT64))


def _upper_product(a: Value, b: Value) -> Value:
    """The upper 64 bits of a product of 128, from the products of the halves."""

    def halves(x: Value) -> tuple[Value, Value]:
        return ew.shift_right(x, 32), ew.bitwise_and(x, 2**32 - 1)

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    first_high, first_low = halves(ew.add(ew.multiply(a_high, b_low), ew.shift_right(ew.multiply(a_low, b_low), 32)))
    second = ew.add(ew.multiply(a_low, b_high), first_low)
    return ew.add(ew.add(ew.multiply(a_high, b_high), first_high), ew.shift_right(second, 32))
