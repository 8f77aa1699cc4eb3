"""Pieces that the rules of many primitives share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from einloom._errors import ShapeError, located
from einloom._ir.builder import current_location, emit
from einloom._ir.graph import Value
from einloom._ir.primitive import Linear, NotLinear, Primitive, Tangents


class LinearMap(Primitive):
    """Linear in its first operand; any others are integers."""

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return emit(self, *operands), emit(self, present(tangents[0]), *operands[1:])


def require(condition: bool, primitive: Primitive, *operands: object) -> None:
    """The front end explains what users get wrong; this is the last line of defence for passes."""
    if not condition:
        raise ShapeError(located(f"{primitive!r} does not apply to {list(operands)}", current_location()))


def present(value: Value | None) -> Value:
    assert value is not None
    return value


def known(operand: Value | Linear) -> Value:
    """An operand that must not depend on the tangents for the operation to be linear."""
    if isinstance(operand, Linear):
        raise NotLinear
    return operand


def shifted(axes: Iterable[int]) -> tuple[int, ...]:
    """Axis numbers after a batch axis is put in front."""
    return tuple(axis + 1 for axis in axes)


def other_axes(rank: int, axes: Iterable[int]) -> tuple[int, ...]:
    excluded = set(axes)
    return tuple(axis for axis in range(rank) if axis not in excluded)
