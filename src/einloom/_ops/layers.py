"""Norms, rotary embeddings and convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einloom._ir.builder import emit_one
from einloom._ir.extents import Extent
from einloom._ir.primitive import Composite
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.contraction import contract
from einloom._ops.indexing import Gather
from einloom._ops.reductions import mean
from einloom._ops.rules import other_axes
from einloom._ops.shapes import Pad, broadcast, expand, flip, iota, rename, reshape


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Conv2d(Composite):
    """NHWC input and OIHW weight: the windows are gathered, then contracted."""

    name = "conv2d"
    stride: tuple[int, int]
    padding: tuple[int, int]

    def decompose(self, x: Value, weight: Value) -> Sequence[Value]:
        x = rename(x, None)
        for axis in (2, 1):
            x = _windows(x, axis, weight.shape[axis + 1], self.stride[axis - 1], self.padding[axis - 1])
        return [contract(x, "nhywxc", rename(weight, None), "ocyx", "nhwo")]


def _windows(x: Value, axis: int, width: Extent, stride: int, padding: int) -> Value:
    """Replace `axis` by two: the window, and the position within it."""
    if padding:
        x = emit_one(Pad(axis, padding, x.shape[axis] + 2 * padding), x)
    grid = (x.shape[axis] - width) // stride + 1, width
    shape = (*x.shape[:axis], *grid, *x.shape[axis + 1 :])
    if width == stride and grid[0] * width == x.shape[axis]:
        return reshape(x, shape)
    positions = ew.add(ew.multiply(iota(grid, 0), stride), iota(grid, 1))
    return emit_one(Gather(axis), x, broadcast(positions, shape, (axis, axis + 1)))
