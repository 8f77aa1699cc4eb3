"""Primitives that combine elements along axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent, product
from einloom._ir.primitive import Labels, Operands, Primitive, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops.elementwise import bitwise_or, cast, divide, equal, not_equal, scale, select, widen
from einloom._ops.reducing import Kind, Reduce, accumulator, rounded_from_accumulator
from einloom._ops.rules import LinearMap, all_but, present, require
from einloom._ops.shapes import Sum, expand, flip, iota, with_extent
from einloom._records import record
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, FLOATS, INT64, Array


class Extremum(Reduce):
    """A maximum or a minimum. Elements that tie for it share its derivative."""

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        x, tangent = operands[0], present(tangents[0])
        result = emit_one(self, x)
        chosen = cast(equal(x, expand(result, x.type, self.axes)), dtypes.arithmetic(x.dtype))
        share = divide(chosen, expand(reduce_sum(chosen, self.axes), x.type, self.axes))
        return [result], [reduce_sum(scale(tangent, cast(share, x.dtype)), self.axes)]


@record
class CumulativeSum(LinearMap):
    name = "cumsum"
    axis: int = -1  # negative, so that a batch axis in front does not move it

    def infer(self, x: TensorType) -> TensorType:
        require(-len(x.shape) <= self.axis < 0 and x.dtype != BOOL, self, x)
        return x

    def reference(self, x: Array) -> Array:
        wide = accumulator(x.dtype)
        return rounded_from_accumulator(np.cumsum(x.astype(wide), self.axis, wide), x.dtype)

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        cotangent = present(cotangents[0])
        along = cotangent.rank + self.axis
        return [flip(emit_one(self, flip(cotangent, along)), along)]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(self, *operands)

    def labels(self, x: TensorType) -> Labels:
        return all_but(len(x.shape) + self.axis, x)


@record
class TopIndices(Primitive):
    """Where the `k` largest along the last axis are, largest first. NaN is largest; ties go to the lower index."""

    name = "top_indices"
    k: Extent

    def infer(self, x: TensorType) -> TensorType:
        require(len(x.shape) > 0, self, x)
        return replace(with_extent(x, len(x.shape) - 1, self.k), dtype=INT64)

    def reference(self, x: Array) -> Any:
        ascending = np.argsort(x[..., ::-1].astype(dtypes.arithmetic(x.dtype)), -1, kind="stable")
        k: Any = self.k
        return (x.shape[-1] - 1 - ascending[..., ::-1][..., :k]).astype(INT64)

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return emit(self, *operands), [None]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(self, *operands)

    def labels(self, x: TensorType) -> Labels:
        return all_but(len(x.shape) - 1, x)


def reduce(kind: Kind, x: Value, axes: Iterable[int]) -> Value:
    ordered = tuple(sorted(axes))
    primitive = Sum(kind, ordered) if kind == "sum" else Extremum(kind, ordered)
    return emit_one(primitive, x) if ordered else x


def reduce_sum(x: Value, axes: Iterable[int]) -> Value:
    return reduce("sum", x, axes)


def mean(x: Value, axes: Sequence[int]) -> Value:
    return cast(divide(reduce_sum(widen(x), axes), product(x.shape[axis] for axis in axes)), x.dtype)


def argmax(x: Value, axis: int) -> Value:
    return position_of_extreme("max", x, axis)


def position_of_extreme(kind: Kind, x: Value, axis: int) -> Value:
    """The first position of the maximum or the minimum, or of a NaN."""
    chosen = equal(x, expand(reduce(kind, x, [axis]), x.type, [axis]))
    if x.dtype in FLOATS:
        chosen = bitwise_or(chosen, not_equal(x, x))
    return reduce("min", select(chosen, iota(x.shape, axis, x.names), x.shape[axis]), [axis])
