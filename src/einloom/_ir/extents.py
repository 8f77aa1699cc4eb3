"""Extents: integers, or polynomials in bounded symbols that get their values at run time.

Equality is structural. Polynomials are kept in a canonical form, so that `seq - 1 + 1` is `seq`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from einloom._integers import ceil_div


class Symbol(NamedTuple):
    """An extent between 1 and `bound`."""

    name: str
    bound: int

    def __str__(self) -> str:
        return self.name


class _PositivePart(NamedTuple):
    """`max(argument, 0)`: what clamping a slice leaves behind."""

    argument: Polynomial

    def __str__(self) -> str:
        return f"max({self.argument}, 0)"


class _Quotient(NamedTuple):
    """`dividend // divisor`, for a divisor that is never below 1."""

    dividend: Extent
    divisor: Extent

    def __str__(self) -> str:
        return f"(({self.dividend}) // ({self.divisor}))"


_Atom: TypeAlias = Symbol | _PositivePart | _Quotient
_Monomial: TypeAlias = tuple[_Atom, ...]
_Terms: TypeAlias = tuple[tuple[_Monomial, int], ...]


class Polynomial:
    __slots__ = ("_hash", "terms")

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Polynomial) and self.terms == other.terms)

    def __add__(self, other: Extent) -> Extent:
        return _add(self, other)

    def __mul__(self, other: Extent) -> Extent:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return _multiply(self, -1)

    def __sub__(self, other: Extent) -> Extent:
        return _add(self, -other)

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _floor_divide(other, self)

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = [str(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]


Extent: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Extent, ...]
Binding: TypeAlias = Mapping[Symbol, Extent]


def symbol(name: str, bound: int) -> Polynomial:
    return _of_atom(Symbol(name, bound))


def as_symbol(extent: Extent) -> Symbol | None:
    """The symbol that `extent` is, if it is exactly one."""
    match _terms(extent):
        case (((Symbol() as found,), 1),):
            return found
    return None


def static_shape(shape: Shape) -> tuple[int, ...] | None:
    """None if an extent is dynamic."""
    extents = tuple(extent for extent in shape if isinstance(extent, int))
    return extents if len(extents) == len(shape) else None


def product(extents: Iterable[Extent]) -> Extent:
    total: Extent = 1
    for extent in extents:
        total = total * extent
    return total


@lru_cache(maxsize=4096)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def maximum(a: Extent, b: Extent) -> Extent:
    return b + _positive_part(a - b)


def minimum(a: Extent, b: Extent) -> Extent:
    return a - _positive_part(a - b)


def exact_quotient(dividend: Extent, divisor: Extent) -> Extent | None:
    """`dividend / divisor` if that is a polynomial with integer coefficients."""
    if divisor == 0:
        return None
    quotient: Extent = 0
    lead, lead_coefficient = _terms(divisor)[0]
    while dividend != 0:
        monomial, coefficient = _terms(dividend)[0]
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % lead_coefficient:
            return None
        term = _canonical([(tuple(rest), coefficient // lead_coefficient)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def substitute(extent: Extent, binding: Binding) -> Extent:
    """Replace the symbols that `binding` has; the result is an int when it has them all."""
    if isinstance(extent, int):
        return extent
    total: Extent = 0
    for monomial, coefficient in extent.terms:
        term: Extent = coefficient
        for atom in monomial:
            if isinstance(atom, Symbol):
                term = term * (binding[atom] if atom in binding else _of_atom(atom))
            elif isinstance(atom, _PositivePart):
                term = term * _positive_part(substitute(atom.argument, binding))
            else:
                term = term * (substitute(atom.dividend, binding) // substitute(atom.divisor, binding))
        total = total + term
    return total


def evaluate(extent: Extent, binding: Binding) -> int:
    value = substitute(extent, binding)
    if not isinstance(value, int):
        raise LookupError(f"the extent {value} depends on an axis that no input has")
    return value


def lower_bound(extent: Extent) -> int:
    return extent if isinstance(extent, int) else _interval(extent)[0]


def upper_bound(extent: Extent) -> int:
    return extent if isinstance(extent, int) else _interval(extent)[1]


def _of_atom(atom: _Atom) -> Polynomial:
    return Polynomial((((atom,), 1),))


def _terms(extent: Extent) -> _Terms:
    return extent.terms if isinstance(extent, Polynomial) else (((), extent),)


def _canonical(terms: Iterable[tuple[_Monomial, int]]) -> Extent:
    merged: dict[_Monomial, int] = {}
    for monomial, coefficient in terms:
        ordered = tuple(sorted(monomial, key=repr))
        merged[ordered] = merged.get(ordered, 0) + coefficient
    # Graded lexicographic order, which exact_quotient's long division relies on.
    kept = sorted((t for t in merged.items() if t[1]), key=lambda t: (-len(t[0]), [repr(atom) for atom in t[0]]))
    if not kept or not kept[0][0]:
        return merged.get((), 0)
    return Polynomial(tuple(kept))


@lru_cache(maxsize=4096)
def _add(a: Polynomial, b: Extent) -> Extent:
    return _canonical(a.terms + _terms(b))


@lru_cache(maxsize=4096)
def _multiply(a: Polynomial, b: Extent) -> Extent:
    return _canonical((m + n, c * d) for m, c in a.terms for n, d in _terms(b))


def _floor_divide(dividend: Extent, divisor: Extent) -> Extent:
    if upper_bound(divisor) < 0:
        dividend, divisor = -dividend, -divisor
    if lower_bound(divisor) < 1:
        raise ZeroDivisionError(f"the divisor {divisor} can be zero")
    exact = exact_quotient(dividend, divisor)
    if exact is not None:
        return exact
    if isinstance(divisor, int):
        whole = _canonical((m, c // divisor) for m, c in _terms(dividend) if c % divisor == 0 or not m)
        rest = dividend - whole * divisor
        if lower_bound(rest) // divisor == upper_bound(rest) // divisor:
            return whole + lower_bound(rest) // divisor
        return whole + _of_atom(_Quotient(rest, divisor))
    return _of_atom(_Quotient(dividend, divisor))


def _positive_part(extent: Extent) -> Extent:
    if lower_bound(extent) >= 0:
        return extent
    if isinstance(extent, int) or upper_bound(extent) <= 0:
        return 0
    if extent.terms[0][1] < 0:
        # One sign only, so that `x[:5]` and `x[-5:]` get the same extent.
        return extent + _positive_part(-extent)
    return _of_atom(_PositivePart(extent))


@lru_cache(maxsize=4096)
def _interval(polynomial: Polynomial) -> tuple[int, int]:
    atoms = [atom for monomial, _ in polynomial.terms for atom in dict.fromkeys(monomial)]
    shared = next((atom for atom in atoms if atoms.count(atom) > 1), None)
    low, high = _termwise_interval(polynomial) if shared is None else _bernstein_interval(polynomial, shared)
    clamp = next((atom for atom in atoms if isinstance(atom, _PositivePart)), None)
    if clamp is None:
        return low, high
    # max(p, 0) is p or 0, and at least both, which is tighter than bounding p and max(p, 0) separately.
    factors = _factors_of_powers(polynomial, clamp)
    cases = factors[0], sum(factor * product([clamp.argument] * power) for power, factor in enumerate(factors))
    lows, highs = [lower_bound(case) for case in cases], [upper_bound(case) for case in cases]
    rises = len(factors) == 2 and lower_bound(factors[1]) >= 0
    falls = len(factors) == 2 and upper_bound(factors[1]) <= 0
    return max(low, max(lows) if rises else min(lows)), min(high, min(highs) if falls else max(highs))


def _termwise_interval(polynomial: Polynomial) -> tuple[int, int]:
    low = high = 0
    for monomial, coefficient in polynomial.terms:
        corners = [coefficient]
        for atom in monomial:
            corners = [corner * end for corner in (min(corners), max(corners)) for end in _atom_interval(atom)]
        low, high = low + min(corners), high + max(corners)
    return low, high


def _bernstein_interval(polynomial: Polynomial, atom: _Atom) -> tuple[int, int]:
    """A polynomial lies between its Bernstein coefficients. Unlike term-by-term bounds, these see that a product of
    non-negative factors, such as `(s - 1) * t` multiplied out, is non-negative."""
    factors = _factors_of_powers(polynomial, atom)
    degree, (start, end) = len(factors) - 1, _atom_interval(atom)
    lows, highs = [], []
    for index in range(degree + 1):
        scaled: Extent = 0
        for power, factor in enumerate(factors):
            choices = itertools.combinations([end] * index + [start] * (degree - index), power)
            scaled += factor * sum(map(math.prod, choices)) * math.factorial(power) * math.factorial(degree - power)
        lows.append(ceil_div(lower_bound(scaled), math.factorial(degree)))
        highs.append(upper_bound(scaled) // math.factorial(degree))
    return min(lows), max(highs)


def _factors_of_powers(polynomial: Polynomial, atom: _Atom) -> list[Extent]:
    """What multiplies `atom ** 0`, `atom ** 1` and so on."""
    degree = max(monomial.count(atom) for monomial, _ in polynomial.terms)
    return [
        _canonical((tuple(a for a in m if a != atom), c) for m, c in polynomial.terms if m.count(atom) == power)
        for power in range(degree + 1)
    ]


def _atom_interval(atom: _Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return 1, atom.bound
    if isinstance(atom, _PositivePart):
        return 0, upper_bound(atom.argument)
    dividends = lower_bound(atom.dividend), upper_bound(atom.dividend)
    corners = [n // d for n in dividends for d in (lower_bound(atom.divisor), upper_bound(atom.divisor))]
    return min(corners), max(corners)


def largest_size(shape: Shape) -> int:
    return math.prod(map(upper_bound, shape))
