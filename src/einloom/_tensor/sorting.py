"""Putting elements in order."""

from __future__ import annotations

import numpy as np

from einloom._ir.builder import emit_one
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.indexing import Gather
from einloom._ops.reductions import TopIndices
from einloom._storage.dtypes import FLOATS
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.bare import Axis, Operand
from einloom._tensor.values.operands import value_of
from einloom._tensor.values.statistics import along_or_flat


@explains_keywords
def argsort(x: Operand, axis: Axis | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort `x`. In either direction NaN comes last, and equal elements always keep their order."""
    return Tensor(_order("argsort", *along_or_flat("argsort", value_of(x), axis), descending, stable))


@explains_keywords
def sort(x: Operand, axis: Axis | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """In either direction NaN comes last, and equal elements always keep their order."""
    value, along = along_or_flat("sort", value_of(x), axis)
    return Tensor(emit_one(Gather(along), value, _order("sort", value, along, descending, stable)))


def _order(operation: str, x: Value, axis: int, descending: bool, stable: bool) -> Value:
    for option, given in (("descending", descending), ("stable", stable)):
        if not isinstance(given, bool | np.bool_):
            raise argument_error(f"{operation}: {option} must be True or False, not {given!r}")
    last, length = x.rank - 1, x.shape[axis]
    keys = shapes.move_axis(x, axis, last)
    if descending:
        keys = ew.negative(keys) if x.dtype in FLOATS else ew.invert(keys)  # the lowest integer has no negative
    # TopIndices puts the largest first, and of equal ones the earliest. Flipping its operand and its result
    # gives the smallest first, and still the earliest.
    from_end = shapes.flip(emit_one(TopIndices(length), shapes.flip(keys, last)), last)
    return shapes.move_axis(ew.subtract(length - 1, from_end), last, axis)
