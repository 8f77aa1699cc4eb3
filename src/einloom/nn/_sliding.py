"""The arguments that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einloom._ir.builder import emit_one
from einloom._ir.extents import Extent, lower_bound, upper_bound
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.dynamic import as_extent


def places_of(operation: str) -> tuple[str, ...]:
    return ("length",) if operation.endswith("1d") else ("height", "width")


def per_axis(operation: str, what: str, given: Any) -> Sequence[Any]:
    places = places_of(operation)
    if not isinstance(given, tuple | list):
        return [given] * len(places)
    if len(given) != len(places):
        raise argument_error(f"{operation}: {what} must be an int or ({', '.join(places)}), not {given!r}")
    return given


def whole(operation: str, what: str, given: Any, least: int) -> int:
    number = as_extent(given)
    if not isinstance(number, int) or number < least:
        raise argument_error(f"{operation}: {what} must be a static int, at least {least}, not {given!r}")
    return number


def whole_per_axis(operation: str, what: str, given: Any, least: int) -> list[int]:
    return [whole(operation, what, number, least) for number in per_axis(operation, what, given)]


def checked_at_run_time(operation: str, result: Value, length: Extent, span: Extent) -> Value:
    """A dynamic axis may turn out shorter than the window. The result depends on the check, so that it is kept."""
    if lower_bound(length - span) >= 0:
        return result
    check = ew.CheckIndex(span, upper_bound(length), 0, f"the padded length of {operation}'s input")
    long_enough = ew.less(0, emit_one(check, emit_one(shapes.ExtentValue(length))))
    return ew.select(shapes.broadcast(long_enough, result.shape, ()), result, 0)
