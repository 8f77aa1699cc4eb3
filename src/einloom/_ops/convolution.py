"""Convolution along any number of axes. An input is `[batch, *places, channels]`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from einloom._ir.builder import emit_one
from einloom._ir.extents import Extent, Shape, static_shape, upper_bound
from einloom._ir.primitive import Composite, Linear, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.bilinear import product_rule
from einloom._ops.contraction import Precision
from einloom._ops.correlation import Correlation
from einloom._ops.indexing import Gather
from einloom._ops.reductions import reduce_sum
from einloom._ops.rules import known, present
from einloom._ops.shapes import Pad, broadcast, flip, iota, move_axis, narrow, permute, rename, reshape, stack
from einloom._ops.windows import SlidingWindow, places_that_fit
from einloom._records import record
from einloom._storage import dtypes


class Sliding(NamedTuple):
    """How a kernel moves along one axis."""

    stride: int
    dilation: int

    def span(self, width: Extent) -> Extent:
        """From the first tap of a kernel to its last."""
        return (width - 1) * self.dilation + 1

    def places(self, length: Extent, width: Extent) -> Extent:
        """At how many places the kernel fits."""
        return places_that_fit(length, width, self.stride, self.dilation)


@record
class Convolution(Composite):
    """The weight is `[out, in / groups, *taps]`."""

    name = "convolution"
    slidings: tuple[Sliding, ...]
    padding: tuple[tuple[int, int], ...]  # before and after each axis
    groups: int
    precision: Precision = None

    def decompose(self, x: Value, weight: Value) -> Sequence[Value]:
        x, weight = rename(x, None), rename(weight, None)
        in_floats = x.dtype in dtypes.FLOATS or weight.dtype in dtypes.FLOATS
        if self.groups > 1 and weight.shape[1] == 1 and in_floats and static_shape(weight.shape):
            return [self._channel_by_channel(x, weight)]
        return [self._correlated(x, weight)]

    def _correlated(self, x: Value, weight: Value) -> Value:
        outputs, inputs, *widths = weight.shape
        windows = []
        for axis, (width, sliding, (before, after)) in enumerate(zip(widths, self.slidings, self.padding), 1):
            places = sliding.places(before + x.shape[axis] + after, width)
            windows.append(SlidingWindow(axis, places, width, sliding.stride, sliding.dilation, -before))
        if self.groups == 1:
            kernel = permute(weight, [*range(2, weight.rank), 1, 0])
            return emit_one(Correlation(tuple(windows), self.precision), x, kernel)

        x = move_axis(reshape(x, (*x.shape[:-1], self.groups, inputs)), x.rank - 1, 0)
        weight = reshape(weight, (self.groups, outputs // self.groups, inputs, *widths))
        kernel = permute(weight, [0, *range(3, weight.rank), 2, 1])
        by_group = emit_one(Correlation(tuple(window.moved(1) for window in windows), self.precision), x, kernel)
        return reshape(move_axis(by_group, 0, by_group.rank - 2), (*by_group.shape[1:-1], outputs))

    def _channel_by_channel(self, x: Value, weight: Value) -> Value:
        for axis, (before, after) in enumerate(self.padding, 1):
            if before or after:
                x = emit_one(Pad(axis, before, before + x.shape[axis] + after), x)
        outputs, _, *widths = weight.shape
        if outputs != self.groups:
            repeated = broadcast(x, (*x.shape, outputs // self.groups), range(x.rank))
            x = reshape(repeated, (*x.shape[:-1], outputs))
        dtype = dtypes.promote(x.dtype, weight.dtype)
        kernel = move_axis(reshape(weight, (outputs, *widths)), 0, len(widths))
        operands = [ew.cast(operand, dtypes.arithmetic(dtype)) for operand in (x, kernel)]
        return ew.cast(emit_one(DepthwiseConvolution(self.slidings), *operands), dtype)


@record
class DepthwiseConvolution(Composite):
    """Each channel by itself, with a kernel of `[*taps, channels]`: a sum of shifted views, which fuses into one loop.

    It has its own transposes, since those of the views would each fill a tensor with zeros.
    """

    name = "depthwise_convolution"
    slidings: tuple[Sliding, ...]

    def infer(self, x: TensorType, kernel: TensorType) -> TensorType:
        return TensorType(x.dtype, (x.shape[0], *self._counts(x.shape, kernel.shape), x.shape[-1]))

    def decompose(self, x: Value, kernel: Value) -> Sequence[Value]:
        # The loop runs along the channels, which lie apart in a stored weight. Gathering copies them side by side.
        kernel = emit_one(Gather(0), kernel, iota(kernel.shape, 0))
        running = None
        for tap, seen in self._taps(x, kernel.shape):
            factors = kernel
            for axis, position in enumerate(tap):
                factors = narrow(factors, axis, position, 1)
            term = ew.multiply(seen, broadcast(reshape(factors, x.shape[-1:]), seen.shape, [x.rank - 1]))
            running = ew.total([running, term])  # at once, so that a sum too long for one loop stores no term
        return [present(running)]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return product_rule(self, operands, tangents)

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        (x, kernel), cotangent = operands, present(cotangents[0])
        if isinstance(x, Linear):
            return [self._cotangent_of_input(cotangent, x.shape, known(kernel)), None]
        all_but_channels = range(len(x.shape) - 1)
        sums = [reduce_sum(ew.multiply(cotangent, seen), all_but_channels) for _, seen in self._taps(x, kernel.shape)]
        return [None, reshape(stack(sums), kernel.shape)]

    def _cotangent_of_input(self, cotangent: Value, shape: Shape, kernel: Value) -> Value:
        """The flipped kernel, over the cotangent with zeros around it and where the stride skipped."""
        for axis, sliding in enumerate(self.slidings):
            margin = sliding.span(kernel.shape[axis]) - 1
            cotangent = emit_one(Pad(axis + 1, margin, margin + shape[axis + 1], sliding.stride), cotangent)
            kernel = flip(kernel, axis)
        everywhere = tuple(sliding._replace(stride=1) for sliding in self.slidings)
        return emit_one(replace(self, slidings=everywhere), cotangent, kernel)

    def _counts(self, x: Shape, kernel: Shape) -> list[Extent]:
        return [sliding.places(length, width) for sliding, length, width in zip(self.slidings, x[1:], kernel)]

    def _taps(self, x: Value, kernel: Shape) -> Iterator[tuple[tuple[int, ...], Value]]:
        """Each position in the kernel, with the view of `x` that it meets."""
        counts = self._counts(x.shape, kernel)
        for tap in itertools.product(*[range(upper_bound(width)) for width in kernel[:-1]]):
            seen = x
            for axis, (position, count, sliding) in enumerate(zip(tap, counts, self.slidings), 1):
                seen = narrow(seen, axis, position * sliding.dilation, count, sliding.stride)
            yield tap, seen
