"""The elementwise primitives in vector code, by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from einloom._backends.cpu.kernels import division, exponentials, floats, logarithms, powers, trigonometry
from einloom._backends.cpu.kernels.code import BITS, I1, I32, I64, Val, larger, select
from einloom._backends.cpu.kernels.exponentials import exp, exp_of_negative, rough_exp2
from einloom._backends.cpu.kernels.floats import fma, pick
from einloom._ops.elementwise import SILU_FLOOR
from einloom._ops.threefry import rounds

__all__ = ["FUNCTIONS", "exp", "exp_of_negative", "fma", "maximum", "minimum", "rough_exp2"]


def _less(a: Val, b: Val) -> Val:
    result: Val = ~a & b if a.kind == I1 else a < b
    return result


def maximum(a: Val, b: Val) -> Val:
    """NaN wins, as in NumPy."""
    return pick((a > b) | a.differs(a), a, b) if a.is_float else pick(_less(a, b), b, a)


def minimum(a: Val, b: Val) -> Val:
    return pick((a < b) | a.differs(a), a, b) if a.is_float else pick(_less(a, b), a, b)


def _scale(a: Val, b: Val) -> Val:
    product = a * b
    return pick(product.differs(product) & (a.equals(0) | b.equals(0)), 0, product)


def _counts_bits(count: Val) -> Val:
    """LLVM leaves a shift by any other count undefined."""
    result: Val = (count >= 0) & (count < BITS[count.kind])
    return result


def _shift_left(x: Val, count: Val) -> Val:
    return pick(_counts_bits(count), x << count, 0)


def _shift_right(x: Val, count: Val) -> Val:
    return pick(_counts_bits(count), x >> count, 0 if x.is_unsigned else x >> BITS[x.kind] - 1)


def _random_bits(key: Val, counter: Val) -> Val:
    def words(x: Val) -> tuple[Val, Val]:
        return x.convert("trunc", I32), (x >> 32).convert("trunc", I32)

    low, high = rounds(words(key), words(counter), lambda x, bits: x.intrinsic("fshl", x, bits))
    result: Val = low.convert("zext", I64) | high.convert("zext", I64) << 32
    return result


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "negative": lambda x: -x,
    "multiply": lambda a, b: a * b,
    "scale": _scale,
    "divide": lambda a, b: a / b,
    "floor_divide": division.floor_divide,
    "remainder": division.remainder,
    "power": powers.power,
    "maximum": maximum,
    "minimum": minimum,
    "abs": abs,
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, select(x.equals(0), 0, x))),
    "floor": floats.floor,
    "copysign": lambda a, b: a.intrinsic("copysign", b),
    "exp": exp,
    "expm1": exponentials.expm1,
    "log": logarithms.log,
    "log1p": logarithms.log1p,
    "log2": partial(logarithms.log_in_base, floats.LOG_2),
    "log10": partial(logarithms.log_in_base, floats.LOG_10),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "tanh": exponentials.tanh,
    "erf": exponentials.erf,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "atan2": trigonometry.atan2,
    "sigmoid": exponentials.sigmoid,
    "silu": lambda x: larger(SILU_FLOOR, x) * exponentials.sigmoid(x),
    "equal": Val.equals,
    "not_equal": Val.differs,
    "less": _less,
    "less_equal": lambda a, b: ~a | b if a.kind == I1 else a <= b,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "invert": lambda x: ~x,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "random_bits": _random_bits,
    "where": select,
}
