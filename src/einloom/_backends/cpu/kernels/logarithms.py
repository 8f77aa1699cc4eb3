"""Logarithms in vector code."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from einloom._backends.cpu.kernels.code import F32, F64, I32, Val
from einloom._backends.cpu.kernels.exponentials import LOG_2_IN_PARTS
from einloom._backends.cpu.kernels.floats import BIAS, FRACTION_BITS, LOG_2, Extended, fma, in_parts, pick, polynomial

# log(1 + f) is 2 atanh(s), for s = f / (f + 2). These are (2 atanh(s) / s - 2) / s² in s², for |s| <= 0.1716.
_TAIL = {
    F32: (2 / 3, 2 / 5, 2 / 7, 2 / 9),
    F64: (
        *(0.6666666666666734, 0.3999999999941355, 0.285714287426629, 0.2222219854262733),
        *(0.18183566027908618, 0.15314004237943848, 0.1479643971447389),
    ),
}
# (_TAIL - 2 / 3) / s² in s², to more bits
_FAR_TAIL = (
    *(0.39999999999999997, 0.2857142857143251, 0.22222222220375715, 0.18181818547755463),
    *(0.15384577292688156, 0.13335585825634197, 0.11688698109041956, 0.11880586214102544),
)
# log2(1 + f) / s in s²
_WIDE_LOG2 = 2.8853900817901614, 0.961796673257163, 0.5770835999138958, 0.4116718745638571, 0.3407449973490054


class _Normalised(NamedTuple):
    """The number `2**exponent * (1 + excess)`, whose second factor is between the roots of 1 / 2 and of 2."""

    exponent: Val
    excess: Val


def _normalised(x: Val) -> _Normalised:
    """For a positive, finite `x`."""
    kind, bits = x.kind, FRACTION_BITS[x.kind]
    subnormal = x < 2.0 ** (1 - BIAS[kind])
    word = pick(subnormal, x * 2.0**bits, x).bits()
    n = (word - x.like(math.sqrt(0.5)).bits()) >> bits
    excess = (word - (n << bits)).convert("bitcast", kind) - 1
    return _Normalised(pick(subnormal, n - bits, n).resized(I32).convert("sitofp", kind), excess)


def _tail(s: Val) -> Val:
    return polynomial(s * s, _TAIL[s.kind]) * (s * s)


def _with_special_values(x: Val, logarithm: Val) -> Val:
    special = pick(x.equals(0), -math.inf, pick(x < 0, x.like(math.nan), x))
    return pick((x > 0) & (x < math.inf), logarithm, special)


def log(x: Val) -> Val:
    (n, f), (high, low) = _normalised(x), LOG_2_IN_PARTS[x.kind]
    s = f / (f + 2)
    # Arranged so that the leading term is f, which is exact.
    return _with_special_values(x, fma(n, high, fma(n, low, fma(s, _tail(s) - f, f))))


def log1p(x: Val) -> Val:
    u = x + 1
    lost = pick((u > 0) & (u < 2.0 ** (FRACTION_BITS[x.kind] + 1)), (x - (u - 1)) / u, 0)
    return pick(u.equals(1), x, log(u) + lost)


def log_in_base(log_of_base: Fraction, x: Val) -> Val:
    """The leading products have short factors and so are exact, which makes the base's own powers come out whole."""
    (n, f), short = _normalised(x), (FRACTION_BITS[x.kind] + 1) // 2
    s, half_square = f / (f + 2), f * f * 0.5
    leading = ((f - half_square).bits() & -(1 << short + 1)).convert("bitcast", x.kind)
    trailing = fma(s, half_square + _tail(s), f - leading - half_square)  # the two add up to log(1 + f)

    factor_high, factor_low = in_parts(1 / log_of_base, short)
    doubling_high, doubling_low = in_parts(LOG_2 / log_of_base, short)
    of_exponent, of_leading = n * doubling_high, leading * factor_high
    large = of_exponent + of_leading
    small = fma(n, doubling_low, fma(leading + trailing, factor_low, trailing * factor_high))
    return _with_special_values(x, large + (small + (of_exponent - large + of_leading)))


def widened_log2(x: Val) -> Val:
    """For a positive, finite float32: a float64 with 37 correct bits."""
    n, f = (part.convert("fpext", F64) for part in _normalised(x))
    s = f / (f + 2)
    return fma(s, polynomial(s * s, _WIDE_LOG2), n)


def extended_log(x: Val) -> Extended:
    """For a positive, finite float64: 65 correct bits."""
    n, f = _normalised(x)
    s = f / (f + 2)
    square = Extended(s * s, fma(s, s, -(s * s)))
    z, two_thirds = square.high, in_parts(Fraction(2, 3), 53)
    factor = Extended.sum(z.like(two_thirds[0]), z * polynomial(z, _FAR_TAIL))
    tail = square.times(s).times(Extended(factor.high, factor.low + two_thirds[1]))
    lost_in_dividing = fma(-s, f, f - (s + s)) * (1 - s) * polynomial(z, (1, 1, 1))

    high, low = in_parts(LOG_2, 42)
    of_excess = Extended.sum(s + s, tail.high)
    whole = Extended.sum(n * high, of_excess.high)
    return Extended.sum(whole.high, fma(n, low, whole.low + (of_excess.low + tail.low + lost_in_dividing)))
