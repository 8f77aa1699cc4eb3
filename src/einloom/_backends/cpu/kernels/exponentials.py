"""The exponential in vector code, and the functions that are made of it."""

from __future__ import annotations

import math
from typing import NamedTuple

from einloom._backends.cpu.kernels.code import F32, F64, Val, larger, smaller
from einloom._backends.cpu.kernels.floats import (
    BIAS,
    LOG_2,
    ROUNDER,
    Extended,
    fma,
    from_library,
    in_parts,
    pick,
    polynomial,
    two_to,
)

# (exp(r) - 1 - r) / r², for |r| <= log(2) / 2
_EXP = {
    F32: (0.49999994, 0.166665196, 0.0416683927, 0.00836878084, 0.00138144672),
    F64: (
        *(0.5000000000000004, 0.16666666666666685, 0.04166666666658188, 0.008333333333315643, 0.0013888888930237734),
        *(1.984126990093075e-4, 2.480150660485525e-5, 2.7557229692242832e-6, 2.762558186508672e-7),
        2.511396088484568e-8,
    ),
}
_EXPM1 = _EXP | {F32: (0.5, 0.16666545, 0.04166629, 0.008366365, 0.0013946035)}  # the same, for exp(r) - 1's error
# 2**r, for |r| <= 1 / 2
_ROUGH_EXP2 = 1.0, 0.693121995, 0.240237185, 0.0559168938, 0.00960039552
_WIDE_EXP2 = 1.0, 0.6931472014643, 0.240226479268, 0.055503344136, 0.00961843999, 0.001339829266, 0.000153519166
# (tanh(x) / x - 1) / x² in x², for |x| <= 0.625
_TANH = -0.333332837, 0.133314908, -0.0537434965, 0.020650588, -0.00571704516
# erf(x) / x - 1 in x², for |x| <= 1
_ERF = 0.128379166, -0.37612626, 0.112836003, -0.0268544443, 0.00518953567, -0.000802084222, 7.88912294e-05
# log(erfc(1 + u)), for 0 <= u <= 3
_LOG_ERFC = -1.84960556, -2.63896275, -0.843167126, -0.0413041227, 0.00956705678, -0.00160284876, 0.000133162714

# The first part has few enough bits that its product with an exponent is exact.
LOG_2_IN_PARTS = {F32: [0.693359375, math.log(2) - 0.693359375], F64: in_parts(LOG_2, 32)}
_GIVES_ZERO = {F32: -104.0, F64: -746.0}
_GIVES_INFINITY = {F32: 89.0, F64: 710.0}
_LOST_BESIDE_ONE = 40.0  # exp(-40) is, even in float64
_FIELD_ROUNDER = {kind: ROUNDER[kind] + BIAS[kind] for kind in BIAS}  # leaves the exponent field of 2 to the integer


class _Reduced(NamedTuple):
    """The argument `doublings * log(2) + rest`."""

    doublings: Val
    rest: Val


def _reduced(x: Val) -> _Reduced:
    rounder, (high, low) = ROUNDER[x.kind], LOG_2_IN_PARTS[x.kind]
    shifted = fma(x, 1 / math.log(2), rounder)
    rest = fma(shifted - rounder, -low, fma(shifted - rounder, -high, x))
    return _Reduced(shifted.bits() - x.like(rounder).bits(), rest)


def exp(x: Val) -> Val:
    kind = x.kind
    n, r = _reduced(smaller(_GIVES_INFINITY[kind], larger(_GIVES_ZERO[kind], x)))
    return _doubled(fma(polynomial(r, _EXP[kind]), r * r, r) + 1, n)


def _doubled(x: Val, times: Val) -> Val:
    """With two factors, so that subnormal results and those just below overflow come out right."""
    first = times >> 1
    return x * two_to(first + BIAS[x.kind], x.kind) * two_to(times - first + BIAS[x.kind], x.kind)


def exp_of_extended(x: Extended) -> Val:
    """A float64 in which hardly more than the last rounding counts."""
    limited, (high, low) = smaller(_GIVES_INFINITY[F64], larger(_GIVES_ZERO[F64], x.high)), LOG_2_IN_PARTS[F64]
    shifted = fma(limited, 1 / math.log(2), ROUNDER[F64])
    n = shifted - ROUNDER[F64]
    r = Extended.sum(fma(n, -high, limited), fma(n, -low, pick(limited.equals(x.high), x.low, 0)))
    linear = Extended.sum(r.high.like(1), r.high)
    rest = fma(polynomial(r.high, _EXP[F64]), r.high * r.high, fma(r.low, linear.high, linear.low))
    return _doubled(linear.high + rest, shifted.bits() - n.like(ROUNDER[F64]).bits())


def expm1(x: Val) -> Val:
    kind = x.kind
    n, r = _reduced(smaller(_GIVES_INFINITY[kind], larger(-_LOST_BESIDE_ONE, x)))
    half_power = two_to(n + (BIAS[kind] - 1), kind)  # the whole may overflow where the result does not
    half = fma(half_power, fma(polynomial(r, _EXPM1[kind]), r * r, r), half_power - 0.5)
    return pick(abs(x) < 2.0**-60, x, half + half)


def exp_of_negative(x: Val) -> Val:
    """Quicker, for `x` up to about 0. Tiny results lose a few bits, and those below the normal range become 0."""
    if x.kind == F64:
        return exp(x)
    x, rounder = larger(-88.0, x), _FIELD_ROUNDER[F32]
    shifted = fma(x, 1 / math.log(2), rounder)
    return polynomial(fma(shifted - rounder, -math.log(2), x), (1, 1, *_EXP[F32])) * two_to(shifted.bits(), F32)


def _exp2(x: Val, coefficients: tuple[float, ...]) -> Val:
    shifted = x + _FIELD_ROUNDER[x.kind]
    return polynomial(x - (shifted - _FIELD_ROUNDER[x.kind]), coefficients) * two_to(shifted.bits(), x.kind)


def rough_exp2(x: Val) -> Val:
    """To 1 part in 200,000, for a float32 `x` up to about 0 whose result will be rounded to bfloat16."""
    return _exp2(larger(-127.0, x), _ROUGH_EXP2)


def narrowed_exp2(x: Val) -> Val:
    """The float32 result for a float64 `x`."""
    return _exp2(smaller(200.0, larger(-200.0, x)), _WIDE_EXP2).convert("fptrunc", F32)


def tanh(x: Val) -> Val:
    size = abs(x)
    if x.kind == F64:
        growth = expm1(smaller(_LOST_BESIDE_ONE, size + size))
        result: Val = growth / (growth + 2)
        return result.intrinsic("copysign", x)
    near = fma(polynomial(x * x, _TANH) * (x * x), size, size)
    decay = exp_of_negative(size * -2)
    return pick(size < 0.625, near, 1 - (decay + decay) / (decay + 1)).intrinsic("copysign", x)


def erf(x: Val) -> Val:
    if x.kind == F64:
        return from_library("erf", x)
    size = smaller(4.0, abs(x))
    near = fma(polynomial(size * size, _ERF), size, size)
    far = 1 - exp_of_negative(polynomial(size - 1, _LOG_ERFC))
    return pick(size < 1, near, far).intrinsic("copysign", x)


def sigmoid(x: Val) -> Val:
    decay = exp(-abs(x))
    result: Val = pick(x < 0, decay, 1) / (decay + 1)
    return result
