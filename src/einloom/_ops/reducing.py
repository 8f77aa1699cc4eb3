"""What every reduction has in common, whether it sums or takes an extreme."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from einloom._ir.builder import emit
from einloom._ir.extents import Extent
from einloom._ir.primitive import Labels, Primitive
from einloom._ir.types import TensorType, select_axes
from einloom._ir.value import Value
from einloom._ops.rules import other_axes, require, shifted
from einloom._records import record
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, FLOAT64, FLOATS, Array, DType

Kind = Literal["sum", "max", "min"]


def accumulator(dtype: DType) -> DType:
    """Float sums run in float64, so that their error does not grow with their length."""
    return FLOAT64 if dtype in FLOATS else dtype


def rounded_from_accumulator(sums: Array, dtype: DType) -> Array:
    return np.asarray(sums).astype(dtypes.arithmetic(dtype)).astype(dtype, copy=False)


def identity(kind: Kind, dtype: DType) -> bool | int | float:
    return 0 if kind == "sum" else dtypes.extreme(dtype, highest=kind == "min")


@record
class Reduce(Primitive):
    """A `Sum` or an `Extremum`, which add the derivatives."""

    name = "reduce"
    kind: Kind
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(all(0 <= a < len(x.shape) for a in self.axes) and (self.kind, x.dtype) != ("sum", BOOL), self, x)
        return select_axes(x, other_axes(len(x.shape), self.axes))

    def reference(self, x: Array) -> Array:
        wide = x.astype(dtypes.arithmetic(x.dtype), copy=False)
        if self.kind == "sum":
            return rounded_from_accumulator(wide.sum(self.axes, accumulator(x.dtype)), x.dtype)
        extreme = np.max if self.kind == "max" else np.min
        return rounded_from_accumulator(extreme(wide, self.axes, initial=identity(self.kind, x.dtype)), x.dtype)

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(replace(self, axes=shifted(self.axes)), *operands)

    def labels(self, x: TensorType) -> Labels:
        return Labels([range(len(x.shape))], [other_axes(len(x.shape), self.axes)], self.kind)
