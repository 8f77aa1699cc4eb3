"""What the vectorised functions of floats are built from.

Their polynomials are minimax fits on the stated intervals. docs/architecture.md lists the error bounds, and the tests
hold them. A lane's result never depends on the other lanes, nor on how many there are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from math import frexp
from typing import NamedTuple

from einloom._backends.cpu.kernels.code import F32, F64, I1, Number, Val, Variable, select

FRACTION_BITS = {F32: 23, F64: 52}
BIAS = {F32: 127, F64: 1023}
# Adding it leaves the nearest integer in the low bits.
ROUNDER = {kind: 1.5 * 2**bits for kind, bits in FRACTION_BITS.items()}

PI = Fraction("3.141592653589793238462643383279502884197169399375105821")
LOG_2 = Fraction("0.6931471805599453094172321214581765680755")
LOG_10 = Fraction("2.302585092994045684017991454684364207601")


def in_parts(number: Fraction, *widths: int) -> list[float]:
    """Floats that add up to a positive `number`: one of at most each width in bits, and then the rest."""
    parts = []
    for width in widths:
        unit = Fraction(2) ** (frexp(number)[1] - width)
        parts.append(float(number // unit * unit))
        number %= unit
    return [*parts, float(number)]


def fma(a: Val, b: Number, c: Number) -> Val:
    """Rounded once where the CPU can, and else twice."""
    return a.intrinsic("fmuladd", b, c)


def pick(condition: Val, a: Number, b: Number) -> Val:
    result: Val = select(condition, a, b)
    return result


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


class Extended(NamedTuple):
    """A float with what its rounding lost, which doubles its precision. It needs fused multiply-adds."""

    high: Val
    low: Val

    @staticmethod
    def sum(larger: Val, smaller: Val) -> Extended:
        high = larger + smaller
        return Extended(high, larger - high + smaller)

    def times(self, other: Extended | Val) -> Extended:
        factor = other.high if isinstance(other, Extended) else other
        high = self.high * factor
        low = fma(self.low, factor, fma(self.high, factor, -high))
        return Extended(high, fma(self.high, other.low, low) if isinstance(other, Extended) else low)


def two_to(exponent_field: Val, kind: str) -> Val:
    """The power of two whose exponent field is in the low bits of an integer."""
    return (exponent_field << FRACTION_BITS[kind]).convert("bitcast", kind)


def floor(x: Val) -> Val:
    target = x.code.target
    if target.architecture != "x86_64" or "avx" in target.present:
        return x.intrinsic("floor")
    # Without the instruction, LLVM would call the C library.
    all_whole = 2.0 ** FRACTION_BITS[x.kind]
    nearest = (abs(x) + all_whole - all_whole).intrinsic("copysign", x)
    return pick(abs(x) < all_whole, pick(nearest > x, nearest - 1, nearest), x)


def from_library(name: str, *operands: Val) -> Val:
    """A function of the C library, called for one lane after another."""
    code, kind, lanes = operands[0].code, operands[0].kind, operands[0].lanes
    places = [code.allocate(x.type) for x in operands]
    for x, place in zip(operands, places):
        code.store(x, place)
    for lane in code.range(0, lanes):
        own = [code.offset(place, kind, lane) for place in places]
        result = code.call(name if kind == F64 else name + "f", kind, 1, [code.load(place, kind) for place in own])
        code.store(result, own[0])
    return code.load(places[0], kind, lanes)


def except_where(rare: Val, exception: Callable[[], Val], usual: Val) -> Val:
    """Like `pick`, but the code for the exception runs only if some lane needs it."""
    code, result = usual.code, Variable(usual)
    for _ in code.when(code.call("llvm.expect.i1", I1, 1, [rare.any(), code.constant(0, I1)])):
        result.set(pick(rare, exception(), usual))
    return result.get()
