"""Rounding for whole numbers: Python's, symbolic extents, and the values in a kernel."""

from __future__ import annotations

from typing import Any, TypeVar, overload

Whole = TypeVar("Whole")


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: Whole | int, divisor: Whole | int) -> Whole | int: ...
def ceil_div(dividend: Any, divisor: Any) -> Any:
    """The quotient rounded up, for a positive divisor."""
    return (dividend + (divisor - 1)) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
