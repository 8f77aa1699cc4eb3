"""The length of a vector, without the overflow of its squares."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent
from einloom._ir.primitive import Composite, Tangents
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.reductions import reduce, reduce_sum
from einloom._ops.rules import present, shifted
from einloom._ops.shapes import expand
from einloom._records import record
from einloom._storage.dtypes import FLOAT32, FLOAT64


@record
class EuclideanNorm(Composite):
    """Of float32 or float64. Its derivative at 0 is 0."""

    name = "norm"
    axes: tuple[int, ...]

    def decompose(self, x: Value) -> Sequence[Value]:
        unit = as_unit(reduce("max", ew.absolute(x), self.axes))
        return [ew.multiply(self._unscaled(ew.divide(x, expand(unit, x.type, self.axes))), unit)]

    def with_float64(self, x: Value) -> Value:
        """For a device that has it. It holds the square of any float32, which spares the pass that finds a unit."""
        return ew.cast(self._unscaled(ew.cast(x, FLOAT64)), x.dtype) if x.dtype == FLOAT32 else self.decompose(x)[0]

    def _unscaled(self, x: Value) -> Value:
        return ew.sqrt(reduce_sum(ew.multiply(x, x), self.axes))

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        (x,), norm = operands, emit_one(self, *operands)
        direction = ew.divide(x, expand(ew.select(ew.equal(norm, 0), np.inf, norm), x.type, self.axes))
        return [norm], [reduce_sum(ew.scale(present(tangents[0]), direction), self.axes)]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(EuclideanNorm(shifted(self.axes)), *operands)


def as_unit(magnitude: Value) -> Value:
    """A divisor with a finite reciprocal. Any constant gives the same norm, so it needs no derivative."""
    limits = np.finfo(magnitude.dtype)
    return ew.minimum(ew.maximum(ew.stop_gradient(magnitude), float(limits.smallest_normal)), float(limits.max))
