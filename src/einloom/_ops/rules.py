"""Pieces that the rules of many primitives share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from einloom._errors import ShapeError, located
from einloom._ir.builder import current_location, emit
from einloom._ir.primitive import Labels, Linear, NotLinear, Primitive, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._storage.dtypes import BOOL, DType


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


def all_but(axis: int | None, *operands: TensorType, results: int = 1) -> Labels:
    """For operands and results of one rank, in which every axis but `axis` only repeats the work."""
    labels = [None if own == axis else own for own in range(len(operands[0].shape))]
    return Labels([labels] * len(operands), [labels] * results)


def addition(dtype: DType) -> Literal["sum", "max"]:
    return "max" if dtype == BOOL else "sum"


def other_axes(rank: int, axes: Iterable[int]) -> tuple[int, ...]:
    excluded = set(axes)
    return tuple(axis for axis in range(rank) if axis not in excluded)
