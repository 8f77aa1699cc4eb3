"""The elementwise primitives in vector code.

The float32 polynomials are minimax fits on the stated intervals. docs/architecture.md lists the error bounds, and
the tests hold them. float64, and the functions that transformers rarely need, call the C library lane by lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from einloom._backends.cpu.kernels.code import (
    BITS,
    F32,
    F64,
    I1,
    I32,
    I64,
    Number,
    Val,
    Variable,
    larger,
    select,
    smaller,
)
from einloom._ops.elementwise import SILU_FLOOR
from einloom._ops.threefry import rounds

# (exp(r) - 1 - r) / r², for |r| <= log(2) / 2
_EXP = 0.49999994, 0.166665196, 0.0416683927, 0.00836878084, 0.00138144672
# 2**r, for |r| <= 1 / 2
_EXP2 = 1.0, 0.693121995, 0.240237185, 0.0559168938, 0.00960039552
# (tanh(x) / x - 1) / x² in x², for |x| <= 0.625
_TANH = -0.333332837, 0.133314908, -0.0537434965, 0.020650588, -0.00571704516
# erf(x) / x - 1 in x², for |x| <= 1
_ERF = 0.128379166, -0.37612626, 0.112836003, -0.0268544443, 0.00518953567, -0.000802084222, 7.88912294e-05
# log(erfc(1 + u)), for 0 <= u <= 3
_LOG_ERFC = -1.84960556, -2.63896275, -0.843167126, -0.0413041227, 0.00956705678, -0.00160284876, 0.000133162714
_LOG2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_EXPONENT_ROUNDER = _ROUNDER + 127  # and this, the exponent field of 2 to that power


def fma(a: Val, b: Number, c: Number) -> Val:
    return a.intrinsic("fmuladd", b, c)


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _library(name: str, *operands: Val) -> Val:
    first = operands[0]
    symbol = name if first.kind == F64 else name + "f"
    lanes = [first.code.call(symbol, first.kind, 1, [x.lane(i) for x in operands]) for i in range(first.lanes)]
    return first.code.vector(lanes)


def _two_to(n: Val) -> Val:
    power: Val = (n + 127) << 23
    return power.convert("bitcast", F32)


def exp(x: Val) -> Val:
    if x.kind == F64:
        return _library("exp", x)
    x = smaller(89.0, larger(-104.0, x))
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    r = fma(shifted - _ROUNDER, -_LOG2_LOW, fma(shifted - _ROUNDER, -_LOG2_HIGH, x))
    mantissa, n = fma(_polynomial(r, _EXP), r * r, r) + 1, shifted.bits() - x.like(_ROUNDER).bits()
    # Two factors, so that subnormal results and those just below overflow come out right.
    return mantissa * _two_to(n >> 1) * _two_to(n - (n >> 1))


def exp_of_negative(x: Val) -> Val:
    """Quicker, for `x` up to about 0. Tiny results lose a few bits, and those below the normal range become 0."""
    if x.kind == F64:
        return exp(x)
    x = larger(-88.0, x)
    shifted = fma(x, 1 / math.log(2), _EXPONENT_ROUNDER)
    return _polynomial(fma(shifted - _EXPONENT_ROUNDER, -math.log(2), x), (1, 1, *_EXP)) * _as_power(shifted)


def rough_exp2(x: Val) -> Val:
    """To 1 part in 200,000, for a float32 `x` up to about 0 whose result will be rounded to bfloat16."""
    x = larger(-127.0, x)
    shifted = x + _EXPONENT_ROUNDER
    return _polynomial(x - (shifted - _EXPONENT_ROUNDER), _EXP2) * _as_power(shifted)


def _as_power(shifted: Val) -> Val:
    power: Val = shifted.bits() << 23
    return power.convert("bitcast", F32)


def _log(x: Val) -> Val:
    if x.kind == F64:
        return _library("log", x)
    tiny = x < 2.0**-126
    word = select(tiny, x * 2.0**24, x).bits()
    n = (word - x.like(math.sqrt(0.5)).bits()) >> 23
    f = (word - (n << 23)).convert("bitcast", F32) - 1
    n = select(tiny, n - 24, n).convert("sitofp", F32)
    # log(1 + f) = 2 atanh(s), arranged so that the leading term is f, which is exact.
    s = f / (f + 2)
    tail = _polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9)) * (s * s)
    result = fma(n, _LOG2_HIGH, fma(n, _LOG2_LOW, fma(s, tail - f, f)))
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return _pick((x > 0) & (x < math.inf), result, special)


def _log1p(x: Val) -> Val:
    if x.kind == F64:
        return _library("log1p", x)
    u = x + 1
    lost = select((u > 0) & (u < 2.0**24), (x - (u - 1)) / u, 0)
    return _pick(u.equals(1), x, _log(u) + lost)


def _tanh(x: Val) -> Val:
    if x.kind == F64:
        return _library("tanh", x)
    size = abs(x)
    near = fma(_polynomial(x * x, _TANH) * (x * x), size, size)
    decay = exp_of_negative(size * -2)
    return _pick(size < 0.625, near, 1 - (decay + decay) / (decay + 1)).intrinsic("copysign", x)


def _erf(x: Val) -> Val:
    if x.kind == F64:
        return _library("erf", x)
    size = smaller(4.0, abs(x))
    near = fma(_polynomial(size * size, _ERF), size, size)
    far = 1 - exp_of_negative(_polynomial(size - 1, _LOG_ERFC))
    return _pick(size < 1, near, far).intrinsic("copysign", x)


def _sigmoid(x: Val) -> Val:
    decay = exp(-abs(x))
    result: Val = select(x < 0, decay, 1) / (decay + 1)
    return result


def _pick(condition: Val, a: Number, b: Number) -> Val:
    result: Val = select(condition, a, b)
    return result


def _less(a: Val, b: Val) -> Val:
    result: Val = ~a & b if a.kind == I1 else a < b
    return result


def maximum(a: Val, b: Val) -> Val:
    """NaN wins, as in NumPy."""
    return _pick((a > b) | a.differs(a), a, b) if a.is_float else _pick(_less(a, b), b, a)


def minimum(a: Val, b: Val) -> Val:
    return _pick((a < b) | a.differs(a), a, b) if a.is_float else _pick(_less(a, b), a, b)


def _scale(a: Val, b: Val) -> Val:
    product = a * b
    return _pick(product.differs(product) & (a.equals(0) | b.equals(0)), 0, product)


def _divmod(a: Val, b: Val) -> tuple[Val, Val]:
    """Python's floor division. By zero it gives what NumPy gives, and never traps."""
    if a.is_float:
        rest = _library("fmod", a, b)
        wrong_side = rest.differs(0) & ((rest < 0) ^ (b < 0))
        quotient = (a - rest) / b - select(wrong_side, a.like(1), 0)
        whole = quotient.intrinsic("floor")
        whole = select(quotient - whole > 0.5, whole + 1, whole)
        whole = select(quotient.equals(0), a.like(0).intrinsic("copysign", a / b), whole)
        rest = select(rest.equals(0), rest.intrinsic("copysign", b), select(wrong_side, rest + b, rest))
        return _pick(b.equals(0), a / b, whole), rest
    traps = b.equals(0) if b.is_unsigned else b.equals(0) | b.equals(-1)
    divisor = select(traps, 1, b)
    quotient = a / divisor
    rest = a - quotient * divisor
    wrong_side = rest.differs(0) & ((rest < 0) ^ (b < 0))
    return _pick(traps, a * b, select(wrong_side, quotient - 1, quotient)), _pick(wrong_side, rest + b, rest)


def _power(a: Val, b: Val) -> Val:
    if a.is_float:
        return _library("pow", a, b)
    result, square, bits = Variable(a.like(1)), Variable(a), Variable(select(b < 0, b & 1, b))
    for _ in a.code.repeat_while(lambda: bits.get().differs(0).any()):
        result.set(select((bits.get() & 1).differs(0), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return _pick((b < 0) & abs(a).differs(1), 0, result.get())


def _counts_bits(count: Val) -> Val:
    """LLVM leaves a shift by any other count undefined."""
    result: Val = (count >= 0) & (count < BITS[count.kind])
    return result


def _shift_left(x: Val, count: Val) -> Val:
    return _pick(_counts_bits(count), x << count, 0)


def _shift_right(x: Val, count: Val) -> Val:
    return _pick(_counts_bits(count), x >> count, 0 if x.is_unsigned else x >> BITS[x.kind] - 1)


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
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "power": _power,
    "maximum": maximum,
    "minimum": minimum,
    "abs": abs,
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, select(x.equals(0), 0, x))),
    "floor": lambda x: x.intrinsic("floor"),
    "exp": exp,
    "log": _log,
    "log1p": _log1p,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "tanh": _tanh,
    "erf": _erf,
    "sin": lambda x: _library("sin", x),
    "cos": lambda x: _library("cos", x),
    "sigmoid": _sigmoid,
    "silu": lambda x: larger(SILU_FLOOR, x) * _sigmoid(x),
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
