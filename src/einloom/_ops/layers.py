"""Norms and rotary embeddings."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._ir.primitive import Composite
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.reductions import mean
from einloom._ops.rules import other_axes
from einloom._ops.shapes import broadcast, expand, flip, iota, reshape
from einloom._records import record


@record
class Normalize(Composite):
    """Layer norm if `centred`, else RMS norm, before the weight and bias."""

    name = "normalize"
    axes: tuple[int, ...]
    eps: float
    centred: bool

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value) -> Sequence[Value]:
        if self.centred:
            x = ew.subtract(x, expand(mean(x, self.axes), x.type, self.axes))
        factor = ew.rsqrt(ew.add(mean(ew.multiply(x, x), self.axes), self.eps))
        return [ew.multiply(x, expand(factor, x.type, self.axes))]


@record
class Rope(Composite):
    """Rotates pairs of features along the last axis. `cos` and `sin` have the shape of `x` with that axis halved."""

    name = "rope"
    interleaved: bool

    def infer(self, x: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value, cos: Value, sin: Value) -> Sequence[Value]:
        # With the two members of a pair on an axis of their own, the rotation is a single elementwise pass.
        member = x.rank if self.interleaved else x.rank - 1
        shape = (*cos.shape[:member], 2, *cos.shape[member:])
        pairs = reshape(x, shape)
        cos, sin = [broadcast(table, shape, other_axes(len(shape), [member])) for table in (cos, sin)]
        sign = broadcast(ew.cast(ew.subtract(ew.multiply(iota((2,), 0), 2), 1), x.dtype), shape, [member])
        crossed = ew.multiply(ew.multiply(flip(pairs, member), sin), sign)
        return [reshape(ew.add(ew.multiply(pairs, cos), crossed), x.shape, x.names)]
