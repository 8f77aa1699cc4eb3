"""The matrix product of unnamed operands, with NumPy's rules."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import zip_longest
from typing import NamedTuple

from einloom._ir.extents import Extent
from einloom._ir.value import Value
from einloom._ops import contraction, shapes
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import shape_error, show, values_of
from einloom._tensor.values.precision import current_precision


class Labelled(NamedTuple):
    value: Value
    labels: tuple[Hashable, ...]


def drop_stretched(x: Labelled, extents: dict[Hashable, Extent]) -> Labelled:
    """Remove axes of extent 1 that broadcast, so that the operand is never repeated along them."""
    kept = [axis for axis, label in enumerate(x.labels) if x.value.shape[axis] == extents[label]]
    return Labelled(shapes.reshape(x.value, tuple(x.value.shape[a] for a in kept)), tuple(x.labels[a] for a in kept))


def matrix_product(x1: Operand, x2: Operand) -> Value:
    a, b = values_of(x1, x2)
    both = f"{show(a)} @ {show(b)}"
    if a.names or b.names:
        raise shape_error(f"matmul: {both}: @ is for unnamed tensors; use el.contract(x, w, axis) or .unnamed()")
    if not a.rank or not b.rank:
        raise shape_error(f"matmul: {both} has a scalar operand; multiply with * instead")
    depths = a.shape[-1], b.shape[-2 if b.rank > 1 else 0]
    if depths[0] != depths[1]:
        raise shape_error(f"matmul: {both} disagree on the contracted extent ({depths[0]} vs {depths[1]})")
    extents: dict[Hashable, Extent] = {}
    for from_end, (left, right) in enumerate(zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1)):
        if left != right and 1 not in (left, right):
            raise shape_error(f"matmul: the batch axes of {both} do not broadcast ({left} vs {right})")
        extents[from_end] = right if left == 1 else left
    batch = tuple(reversed(extents))
    rows, columns = ("m",) if a.rank > 1 else (), ("n",) if b.rank > 1 else ()
    extents |= {"k": depths[0], "m": a.shape[-2 if rows else 0], "n": b.shape[-1]}
    operands = Labelled(a, (*batch, *rows, "k")[-a.rank :]), Labelled(b, (*batch, "k", *columns)[-b.rank :])
    first, second = [drop_stretched(x, extents) for x in operands]
    return contraction.contract_as_typed(*first, *second, (*batch, *rows, *columns), current_precision())
