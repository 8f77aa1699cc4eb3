"""The causal convolution of each channel by itself."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._ir.builder import emit_one
from einloom._ir.extents import upper_bound
from einloom._ir.primitive import Composite, Linear, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.bilinear import product_rule
from einloom._ops.reductions import reduce_sum
from einloom._ops.rules import known, other_axes, present, require
from einloom._ops.shapes import Pad, at_position, broadcast, narrow, rename, stack
from einloom._records import record


@record
class ShortConv(Composite):
    """Of `x` along `axis`, with zeros before the start. `weight` is `[tap, ...]` and then the `features` of x's axes.

    The last tap multiplies the token itself, and the others earlier tokens, or later ones if it runs `backwards`. That
    is its own transpose, which is one loop, where transposing the decomposition would pad once for each tap.
    """

    name = "short_conv"
    axis: int
    features: tuple[int, ...]
    backwards: bool = False

    def infer(self, x: TensorType, weight: TensorType) -> TensorType:
        taps, *features = weight.shape
        shapes_fit = isinstance(taps, int) and taps > 0 and features == [x.shape[axis] for axis in self.features]
        require(shapes_fit and self.axis not in self.features and weight.dtype == x.dtype, self, x, weight)
        return x

    def decompose(self, x: Value, weight: Value) -> Sequence[Value]:
        terms = []
        for tap, shifted in enumerate(self._shifted(x, upper_bound(weight.shape[0]))):
            factors = at_position(weight, 0, tap)
            terms.append(ew.multiply(shifted, broadcast(factors, x.shape, self.features)))
        return [rename(present(ew.total(terms)), x.names)]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return product_rule(self, operands, tangents)

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        (x, weight), cotangent = operands, present(cotangents[0])
        if isinstance(x, Linear):
            return [emit_one(ShortConv(self.axis, self.features, not self.backwards), cotangent, known(weight)), None]
        summed, taps = other_axes(x.rank, self.features), upper_bound(weight.shape[0])
        of_taps = stack(reduce_sum(ew.scale(cotangent, shifted), summed) for shifted in self._shifted(x, taps))
        return [None, rename(of_taps, weight.type.names)]

    def _shifted(self, x: Value, taps: int) -> list[Value]:
        """What each tap multiplies."""
        tokens, past = x.shape[self.axis], taps - 1
        padded = emit_one(Pad(self.axis, 0 if self.backwards else past, tokens + past), x)
        return [narrow(padded, self.axis, past - tap if self.backwards else tap, tokens) for tap in range(taps)]
