"""Powers in vector code. They are worked out in twice the precision, so a result that the dtype holds is exact."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TypeVar

from einloom._backends.cpu.kernels.code import F32, F64, Val, Variable
from einloom._backends.cpu.kernels.exponentials import exp_of_extended, narrowed_exp2
from einloom._backends.cpu.kernels.floats import Extended, except_where, floor, fma, from_library, pick
from einloom._backends.cpu.kernels.logarithms import extended_log, widened_log2

T = TypeVar("T")
_LARGEST_MULTIPLIED_OUT = 64


def _needs_library(x: Val) -> bool:
    return x.kind == F64 and not x.code.target.fuses_multiply_add


def power(x: Val, y: Val) -> Val:
    if not x.is_float:
        return _of_integers(x, y)
    if _needs_library(x):
        return from_library("pow", x, y)
    if x.kind == F32:
        of_size = narrowed_exp2(y.convert("fpext", F64) * widened_log2(abs(x)))
    else:
        of_size = exp_of_extended(extended_log(abs(x)).times(y))
    ordinary = (x > 0) & (x < math.inf) & (abs(y) < math.inf)
    return except_where(~ordinary, lambda: _special(x, y, of_size), of_size)


def _special(x: Val, y: Val, of_size: Val) -> Val:
    """C's rules. `of_size` is `|x| ** y` where both are finite and `x` is not zero."""
    size = abs(x)
    is_limit = size.equals(0) | size.equals(math.inf) | abs(y).equals(math.inf)
    limit = pick((size > 1) ^ (y > 0), x.like(0), math.inf)
    result = pick(size.equals(1), 1, pick(is_limit, limit, of_size))

    is_whole = floor(y).equals(y)
    is_odd = is_whole & floor(y * 0.5).differs(y * 0.5)
    result = pick(is_odd, result.intrinsic("copysign", x), result)
    undefined = x.differs(x) | y.differs(y) | ((x < 0) & (x > -math.inf) & ~is_whole)
    return pick(y.equals(0) | x.equals(1), 1, pick(undefined, math.nan, result))


def power_of_constant(x: Val, exponent: float) -> Val:
    """Small whole and half powers of a float are multiplied out."""
    if exponent == -1:
        reciprocal: Val = x.like(1) / x
        return reciprocal
    is_simple = 0 < abs(exponent) <= _LARGEST_MULTIPLIED_OUT and (2 * exponent).is_integer()
    if not is_simple or _needs_library(x):
        return power(x, x.like(exponent))
    takes_root = not exponent.is_integer()
    if takes_root:  # unlike a root, such a power takes -0.0 and -inf for positive
        x = pick(x.equals(-math.inf), math.inf, x + 0)
    count = int(abs(exponent) * (2 if takes_root else 1))
    multiplied_out = _float32_multiplied_out if x.kind == F32 else _float64_multiplied_out
    return multiplied_out(x, count, takes_root, exponent < 0)


def _float32_multiplied_out(x: Val, count: int, takes_root: bool, inverts: bool) -> Val:
    base = x.convert("fpext", F64)
    base = base.intrinsic("sqrt") if takes_root else base
    base = base.like(1) / base if inverts else base
    return _by_squaring(base, count, operator.mul).convert("fptrunc", F32)


def _float64_multiplied_out(x: Val, count: int, takes_root: bool, inverts: bool) -> Val:
    base = Extended(x, x.like(0))
    if takes_root:
        root = x.intrinsic("sqrt")
        # The error of a tiny root's square would underflow.
        scale = pick(x < 2.0**-900, x.like(2.0**100), 1)
        scaled = root * scale
        base = Extended(root, fma(-scaled, scaled, x * scale * scale) / (scaled * scale * 2))
    if inverts:
        inverse = x.like(1) / base.high
        base = Extended(inverse, fma(-inverse, base.low, fma(-inverse, base.high, 1)) * inverse)
    high, low = _by_squaring(base, count, Extended.times)
    return pick(low.differs(0) & (abs(low) < math.inf), high + low, high)


def _by_squaring(base: T, count: int, multiply: Callable[[T, T], T]) -> T:
    if count == 1:
        return base
    root = _by_squaring(base, count // 2, multiply)
    square = multiply(root, root)
    return multiply(square, base) if count % 2 else square


def _of_integers(x: Val, y: Val) -> Val:
    result, square, bits = Variable(x.like(1)), Variable(x), Variable(pick(y < 0, y & 1, y))
    for _ in x.code.repeat_while(lambda: bits.get().differs(0).any()):
        result.set(pick((bits.get() & 1).differs(0), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return pick((y < 0) & abs(x).differs(1), 0, result.get())
