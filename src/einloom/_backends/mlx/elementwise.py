"""The elementwise primitives in MLX, with NumPy's results at the edges."""

from __future__ import annotations

from collections.abc import Callable

import mlx.core as mx

from einloom._backends.mlx.arrays import DTYPES, Lazy, number
from einloom._ops.elementwise import SILU_FLOOR
from einloom._ops.threefry import rounds
from einloom._storage.dtypes import (
    BOOL,
    FLOAT32,
    FLOATS,
    INTEGERS,
    DType,
    integer_range,
)


def cast(x: Lazy, source: DType, target: DType) -> Lazy:
    if target == BOOL:
        return x != 0
    if source in FLOATS and target in INTEGERS:
        wide, held = x.astype(mx.float32), integer_range(target)
        low, high = number(float(held.start), FLOAT32), number(float(held.stop), FLOAT32)
        inside = mx.where((wide > low) & (wide < high), wide, 0).astype(DTYPES[target])
        return mx.where(wide >= high, number(held[-1], target), mx.where(wide <= low, number(held[0], target), inside))
    return (x.astype(mx.float32) if target in FLOATS else x).astype(DTYPES[target])


def _is_float(x: Lazy) -> bool:
    return bool(mx.issubdtype(x.dtype, mx.floating))


def _is_unsigned(x: Lazy) -> bool:
    return bool(mx.issubdtype(x.dtype, mx.unsignedinteger))


def _traps(divisor: Lazy) -> Lazy:
    return divisor == 0 if _is_unsigned(divisor) else (divisor == 0) | (divisor == -1)


def _scale(a: Lazy, b: Lazy) -> Lazy:
    product = a * b
    return mx.where(mx.isnan(product) & ((a == 0) | (b == 0)), 0, product)


def _copysign(a: Lazy, b: Lazy) -> Lazy:
    return mx.where((a.view(mx.int32) ^ b.view(mx.int32)) < 0, -a, a)


def _sigmoid(x: Lazy) -> Lazy:
    decay = mx.exp(-mx.abs(x))
    return mx.where(x < 0, decay, 1) / (1 + decay)


def _remainder(a: Lazy, b: Lazy) -> Lazy:
    if _is_float(a):
        return _copysign(mx.remainder(a, b), b)
    return mx.remainder(a, mx.where(_traps(b), 1, b))


def _floor_divide(a: Lazy, b: Lazy) -> Lazy:
    rest = _remainder(a, b)
    steps_down = (rest != 0) & ((a < 0) != (b < 0))
    if not _is_float(a):
        # Towards zero first, where the subtraction cannot overflow and the division is exact.
        exact = (a - mx.where(steps_down, rest - b, rest)) // mx.where(_traps(b), 1, b)
        return mx.where(_traps(b), a * b, exact - steps_down.astype(a.dtype))
    towards_zero = mx.remainder(mx.abs(a), mx.abs(b)) * mx.sign(a)
    quotient = (a - towards_zero) / b - steps_down.astype(a.dtype)
    whole = mx.floor(quotient)
    return mx.where(b == 0, a / b, _copysign(mx.where(quotient - whole > 0.5, whole + 1, whole), a / b))


def _power(a: Lazy, b: Lazy) -> Lazy:
    if _is_float(a):
        return mx.power(a, b)
    return mx.where((b < 0) & (mx.abs(a) != 1), 0, mx.power(a, mx.where(b < 0, b & 1, b)))


def _counts_bits(count: Lazy) -> Lazy:
    return (count >= 0) & (count < 8 * count.itemsize)


def _shift_left(x: Lazy, count: Lazy) -> Lazy:
    return mx.where(_counts_bits(count), x << (count & 8 * x.itemsize - 1), 0)


def _shift_right(x: Lazy, count: Lazy) -> Lazy:
    last = 8 * x.itemsize - 1
    return mx.where(_counts_bits(count), x >> (count & last), 0 if _is_unsigned(x) else x >> last)


def _random_bits(key: Lazy, counter: Lazy) -> Lazy:
    def words(x: Lazy) -> tuple[Lazy, Lazy]:
        return x.astype(mx.uint32), (x >> 32).astype(mx.uint32)

    low, high = rounds(words(key), words(counter), lambda x, bits: (x << bits) | (x >> (32 - bits)))
    return low.astype(mx.int64) | (high.astype(mx.int64) << 32)


_SAME_NAME = "add subtract negative multiply divide maximum minimum abs floor equal not_equal less less_equal where"
_SAME_NAME += " exp expm1 log log1p log2 log10 sqrt rsqrt tanh erf cos"
FUNCTIONS: dict[str, Callable[..., Lazy]] = {
    **{name: getattr(mx, name) for name in _SAME_NAME.split()},
    "scale": _scale,
    "copysign": _copysign,
    "sin": lambda x: mx.where(x == 0, x, mx.sin(x)),  # on the CPU its own loses the sign of zero
    "atan2": mx.arctan2,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "power": _power,
    "sign": lambda x: mx.where(x != x, x, mx.sign(x)),
    "sigmoid": _sigmoid,
    "silu": lambda x: mx.where(x < SILU_FLOOR, SILU_FLOOR, x) * _sigmoid(x),
    "and": mx.bitwise_and,
    "or": mx.bitwise_or,
    "xor": mx.bitwise_xor,
    "invert": lambda x: ~x,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "random_bits": _random_bits,
}
