"""Python's floor division in vector code. By zero it gives what NumPy gives, and never traps."""

from __future__ import annotations

from einloom._backends.cpu.kernels.code import F32, F64, Val
from einloom._backends.cpu.kernels.floats import FRACTION_BITS, except_where, floor, fma, from_library, pick


def floor_divide(a: Val, b: Val) -> Val:
    if not a.is_float:
        return _of_integers(a, b)[0]
    rest = _fmod(a, b)
    quotient = (a - rest) / b - pick(_is_on_wrong_side(rest, b), a.like(1), 0)
    whole = floor(quotient)
    whole = pick(quotient - whole > 0.5, whole + 1, whole)
    return pick(b.equals(0), a / b, pick(quotient.equals(0), a.like(0).intrinsic("copysign", a / b), whole))


def remainder(a: Val, b: Val) -> Val:
    if not a.is_float:
        return _of_integers(a, b)[1]
    rest = _fmod(a, b)
    return pick(rest.equals(0), rest.intrinsic("copysign", b), pick(_is_on_wrong_side(rest, b), rest + b, rest))


def _is_on_wrong_side(rest: Val, divisor: Val) -> Val:
    result: Val = rest.differs(0) & ((rest < 0) ^ (divisor < 0))
    return result


def _fmod(a: Val, b: Val) -> Val:
    """Exact, as C's is. That takes over where the quotient is too large to be held to the unit."""
    fuses = a.code.target.fuses_multiply_add
    if a.kind == F64 and not fuses:
        return from_library("fmod", a, b)
    size, step = abs(a), abs(b)
    steps = floor(size / step)  # one too many, if the division rounds up to it
    if fuses:
        rest = fma(-steps, step, size)
    else:
        wide_size, wide_steps, wide_step = (x.convert("fpext", F64) for x in (size, steps, step))
        rest = (wide_size - wide_steps * wide_step).convert("fptrunc", F32)
    rest = pick(size < step, size, pick(rest < 0, rest + step, rest)).intrinsic("copysign", a)
    return except_where(steps >= 2.0 ** (FRACTION_BITS[a.kind] + 1), lambda: from_library("fmod", a, b), rest)


def _of_integers(a: Val, b: Val) -> tuple[Val, Val]:
    traps = b.equals(0) if b.is_unsigned else b.equals(0) | b.equals(-1)
    divisor = pick(traps, 1, b)
    quotient = a / divisor
    rest = a - quotient * divisor
    wrong_side = _is_on_wrong_side(rest, b)
    return pick(traps, a * b, pick(wrong_side, quotient - 1, quotient)), pick(wrong_side, rest + b, rest)
