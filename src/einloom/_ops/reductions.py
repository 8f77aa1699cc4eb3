"""Primitives that combine elements along axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent, product
from einloom._ir.graph import Value
from einloom._ir.primitive import Labels, NotLinear, Operands, Piece, Primitive, Tangents
from einloom._ir.types import TensorType, select_axes
from einloom._ops.elementwise import bitwise_or, cast, divide, equal, not_equal, scale, select, widen
from einloom._ops.rules import LinearMap, all_but, other_axes, present, require, shifted
from einloom._ops.shapes import expand, flip, iota, with_extent
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, FLOAT64, FLOATS, INT64, Array, DType

Kind = Literal["sum", "max", "min"]


def accumulator(dtype: DType) -> DType:
    """Float sums run in float64, so that their error does not grow with their length."""
    return FLOAT64 if dtype in FLOATS else dtype


def _rounded(sums: Array, dtype: DType) -> Array:
    return np.asarray(sums).astype(dtypes.arithmetic(dtype)).astype(dtype, copy=False)


def identity(kind: Kind, dtype: DType) -> bool | int | float:
    return 0 if kind == "sum" else dtypes.extreme(dtype, highest=kind == "min")


@dataclass(frozen=True)
class Reduce(Primitive):
    name = "reduce"
    kind: Kind
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(all(0 <= a < len(x.shape) for a in self.axes) and (self.kind, x.dtype) != ("sum", BOOL), self, x)
        return select_axes(x, other_axes(len(x.shape), self.axes))

    def reference(self, x: Array) -> Array:
        wide = x.astype(dtypes.arithmetic(x.dtype), copy=False)
        if self.kind == "sum":
            return _rounded(wide.sum(self.axes, accumulator(x.dtype)), x.dtype)
        extreme = np.max if self.kind == "max" else np.min
        return _rounded(extreme(wide, self.axes, initial=identity(self.kind, x.dtype)), x.dtype)

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        x, tangent = operands[0], present(tangents[0])
        result = emit_one(self, x)
        if self.kind != "sum":
            chosen = cast(equal(x, expand(result, x.type, self.axes)), dtypes.arithmetic(x.dtype))
            share = divide(chosen, expand(reduce_sum(chosen, self.axes), x.type, self.axes))
            tangent = scale(tangent, cast(share, x.dtype))
        return [result], [reduce_sum(tangent, self.axes)]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        if self.kind != "sum":
            raise NotLinear
        return [expand(present(cotangents[0]), operands[0].type, self.axes)]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(replace(self, axes=shifted(self.axes)), *operands)

    def labels(self, x: TensorType) -> Labels:
        return Labels([range(len(x.shape))], [other_axes(len(x.shape), self.axes)], self.kind)

    def shard(self, operands: Sequence[Value], piece: Piece) -> Sequence[Value]:
        return emit(self, cast(operands[0], piece.results[0].dtype))


@dataclass(frozen=True)
class CumulativeSum(LinearMap):
    """Along the last axis."""

    name = "cumsum"

    def infer(self, x: TensorType) -> TensorType:
        require(len(x.shape) > 0 and x.dtype != BOOL, self, x)
        return x

    def reference(self, x: Array) -> Array:
        return _rounded(np.cumsum(x.astype(accumulator(x.dtype)), -1, accumulator(x.dtype)), x.dtype)

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        cotangent = present(cotangents[0])
        return [flip(emit_one(self, flip(cotangent, cotangent.rank - 1)), cotangent.rank - 1)]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(self, *operands)

    def labels(self, x: TensorType) -> Labels:
        return all_but(len(x.shape) - 1, x)


@dataclass(frozen=True)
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
    return emit_one(Reduce(kind, ordered), x) if ordered else x


def reduce_sum(x: Value, axes: Iterable[int]) -> Value:
    return reduce("sum", x, axes)


def mean(x: Value, axes: Sequence[int]) -> Value:
    return cast(divide(reduce_sum(widen(x), axes), product(x.shape[axis] for axis in axes)), x.dtype)


def argmax(x: Value, axis: int) -> Value:
    """The first position of the maximum, or of a NaN."""
    chosen = equal(x, expand(reduce("max", x, [axis]), x.type, [axis]))
    if x.dtype in FLOATS:
        chosen = bitwise_or(chosen, not_equal(x, x))
    return reduce("min", select(chosen, iota(x.shape, axis, x.names), x.shape[axis]), [axis])
