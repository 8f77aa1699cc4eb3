"""Sine, cosine and the arctangent in vector code. The C library takes only angles too large to reduce here."""

from __future__ import annotations

import math

from einloom._backends.cpu.kernels.code import F32, F64, Val
from einloom._backends.cpu.kernels.floats import (
    FRACTION_BITS,
    PI,
    ROUNDER,
    Extended,
    except_where,
    fma,
    from_library,
    in_parts,
    pick,
    polynomial,
)

# sin(r) / r in r², for |r| <= pi / 2, to 35 bits
_WIDE_SIN = 1.0, -0.1666666662583, 0.00833333109465666, -1.98408663338e-4, 2.7525285697e-6, -2.388712996e-8
# (sin(r) / r - 1) / r² and (cos(r) - 1 + r² / 2) / r⁴ in r², for |r| <= pi / 4
_SIN = (
    *(-0.16666666666666632, 0.008333333333322411, -1.984126982980524e-4),
    *(2.7557313690976683e-6, -2.50507579608447e-8, 1.5896786336048995e-10),
)
_COS = (
    *(0.0416666666666666, -0.001388888888887412, 2.4801587289479413e-5),
    *(-2.755731435148998e-7, 2.0875723153537787e-9, -1.1359641363691952e-11),
)
# (atan(t) / t - 1) / t² in t², for |t| <= 1 / 2
_ATAN = {
    F32: (-0.33333236, 0.1999432, -0.14176138, 0.10165385, -0.051414125),
    F64: (
        *(-0.33333333333332993, 0.1999999999990564, -0.14285714276589898, 0.11111110667832468),
        *(-0.09090896436032474, 0.0769207672013401, -0.06663837612776435, 0.05858471546776164),
        *(-0.05122733426537115, 0.04188446416447281, -0.02746469525173258, 0.010136763752434606),
    ),
}
_LARGEST_REDUCED = 2.0**26


def sin(x: Val) -> Val:
    return _wave("sin", x, quarter_turns=0)


def cos(x: Val) -> Val:
    return _wave("cos", x, quarter_turns=1)


def _wave(name: str, x: Val, quarter_turns: int) -> Val:
    """The sine of `x` plus so many quarter turns."""
    if x.kind == F64 and not x.code.target.fuses_multiply_add:
        return from_library(name, x)
    usual = _float32_wave(x, quarter_turns) if x.kind == F32 else _float64_wave(x, quarter_turns)
    return except_where(abs(x) > _LARGEST_REDUCED, lambda: from_library(name, x), usual)


def _float32_wave(x: Val, quarter_turns: int) -> Val:
    """In float64, where one polynomial covers half a turn, and only the last rounding counts."""
    rest, rounder = x.convert("fpext", F64), ROUNDER[F64]
    if quarter_turns:
        shifted = fma(rest, 1 / math.pi, 0.5) + rounder
        half_turns = shifted - rounder - 0.5
    else:
        shifted = fma(rest, 1 / math.pi, rounder)
        half_turns = shifted - rounder
    # Unless they are fused, the products are exact only with short parts.
    for part in in_parts(PI, 53) if x.code.target.fuses_multiply_add else in_parts(PI, 26, 26):
        rest = fma(half_turns, -part, rest)
    return _negated_if_odd(polynomial(rest * rest, _WIDE_SIN) * rest, shifted.bits()).convert("fptrunc", F32)


def _float64_wave(x: Val, quarter_turns: int) -> Val:
    first, second, third = in_parts(PI / 2, 53, 53)
    shifted = fma(x, 2 / math.pi, ROUNDER[F64])
    turns, quadrant = shifted - ROUNDER[F64], shifted.bits() + quarter_turns
    correction = turns * -second
    r, lost = Extended.sum(fma(turns, -first, x), correction)
    lost = fma(turns, -third, lost + fma(turns, -second, -correction))  # the reduced angle is r + lost

    square = r * r
    sine = pick(x.equals(0), x, r + fma(polynomial(square, _SIN), square * r, lost))
    parabola = fma(square, -0.5, 1)
    beyond_parabola = fma(polynomial(square, _COS), square * square, fma(square, -0.5, 1 - parabola))
    cosine = parabola + fma(-r, lost, beyond_parabola)
    return _negated_if_odd(pick((quadrant & 1).equals(0), sine, cosine), quadrant.shift_in_zeros(1))


def _negated_if_odd(x: Val, count: Val) -> Val:
    word: Val = x.bits() ^ count << 63
    return word.convert("bitcast", F64)


def atan2(y: Val, x: Val) -> Val:
    """The angle is measured from the nearest axis or diagonal."""
    is_steep, is_left = abs(y) > abs(x), x.bits() < 0
    short, long = pick(is_steep, abs(x), abs(y)), pick(is_steep, abs(y), abs(x))
    is_tie = short.equals(long)  # whose tangent may be 0 / 0 or inf / inf
    is_diagonal = (short > long * 0.5) | (is_tie & (long > 0))
    shrink = pick(long > 1, x.like(0.5), 1)  # so that the sum cannot overflow
    rise = pick(is_diagonal, (short - long) * shrink, short)
    run = pick(is_diagonal, fma(short, shrink, long * shrink), long)
    tangent = pick(is_tie, 0, rise / run)
    angle = fma(polynomial(tangent * tangent, _ATAN[x.kind]), tangent * tangent * tangent, tangent)

    eighth_turns = pick(is_diagonal, 1, pick(is_steep, x.like(2), 0))
    eighth_turns = pick(is_left, 4 - eighth_turns, eighth_turns)
    angle = pick(is_steep ^ is_left, -angle, angle)
    high, low = in_parts(PI / 4, FRACTION_BITS[x.kind] - 1)
    return fma(eighth_turns, high, fma(eighth_turns, low, angle)).intrinsic("copysign", y)
