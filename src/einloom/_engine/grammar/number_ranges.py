"""A number's bounds, in a form that llguidance gets right.

Its exclusive bounds can admit the bound itself: 0, for a number above 0 and at most 0.5. They also admit
0.99999999999999999999, which every parser reads as 1. And under an inclusive 0.25 it does not admit 0.2.
"""

from __future__ import annotations

from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, Context, Decimal
from typing import Any, NamedTuple

LARGEST_EXACT = 2**53  # llguidance holds numbers as doubles
_DIGITS = 15  # it reads a longer fraction with an error in the last place
_DECIMALS = 18  # and holds one in 64 bits
_EXACT = Context(prec=400)


class NumberBound(NamedTuple):
    value: float
    is_lower: bool
    is_exclusive: bool


def range_schema(bounds: list[NumberBound], integers_only: bool) -> dict[str, Any]:
    """A schema with inclusive bounds that lie within these."""
    lower = [_inclusive(bound, integers_only) for bound in bounds if bound.is_lower]
    upper = [_inclusive(bound, integers_only) for bound in bounds if not bound.is_lower]
    ends = ({"minimum": max(lower)} if lower else {}) | ({"maximum": min(upper)} if upper else {})
    written = {keyword: _as_json(end) for keyword, end in ends.items()}
    shortened = {_rounded(end, -decimals, ROUND_DOWN) for end in ends.values() for decimals in range(1, _DECIMALS + 1)}
    missed = [
        _as_json(number)
        for number in sorted(shortened)
        if number != int(number) and ends.get("minimum", number) <= number <= ends.get("maximum", number)
    ]
    return {"anyOf": [written, {"enum": missed}]} if missed else written


def _inclusive(bound: NumberBound, integers_only: bool) -> Decimal:
    value = Decimal(repr(max(-LARGEST_EXACT, min(bound.value, LARGEST_EXACT))))
    last_place = 0 if integers_only else min(0, max(value.adjusted() + 1 - _DIGITS, -_DECIMALS))
    within = _rounded(value, last_place, ROUND_CEILING if bound.is_lower else ROUND_FLOOR)
    if bound.is_exclusive and within == value:
        return _EXACT.add(within, Decimal(f"{1 if bound.is_lower else -1}e{last_place}"))
    return within


def _rounded(value: Decimal, last_place: int, rounding: str) -> Decimal:
    return value.quantize(Decimal(f"1e{last_place}"), rounding, _EXACT)


def _as_json(number: Decimal) -> float:
    return int(number) if number == int(number) else float(number)
