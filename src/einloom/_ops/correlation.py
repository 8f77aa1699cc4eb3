"""The product at the heart of a convolution. Both of its transposes are correlations again."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent, Shape, product
from einloom._ir.primitive import Composite, Linear, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.bilinear import as_factor, product_rule
from einloom._ops.contraction import Precision, contract
from einloom._ops.rules import known, present
from einloom._ops.shapes import map_all, move_axis, permute, reshape
from einloom._ops.windows import Phases, SlidingWindow, gather_back, padded, taps_of, with_places
from einloom._records import record
from einloom._storage import dtypes
from einloom._storage.dtypes import BFLOAT16, FLOAT32, DType


@record
class Correlation(Composite):
    """`[*shared, batch, *lengths, in]` by `[*shared, *taps, in, out]` gives `[*shared, batch, *places, out]`."""

    name = "correlation"
    windows: tuple[SlidingWindow, ...]
    precision: Precision = None

    @property
    def _batch_axis(self) -> int:
        return self.windows[0].axis - 1

    def infer(self, x: TensorType, kernel: TensorType) -> TensorType:
        shape = (*with_places(x.shape, self.windows)[:-1], kernel.shape[-1])
        return TensorType(dtypes.promote(x.dtype, kernel.dtype), shape)

    def decompose(self, x: Value, kernel: Value) -> Sequence[Value]:
        dtype, (x, windows) = dtypes.promote(x.dtype, kernel.dtype), padded(x, self.windows)
        x, kernel = self._as_multiplied(x, dtype), self._as_multiplied(kernel, dtype)
        shared = range(self._batch_axis)
        places, taps = [f"place {w.axis}" for w in windows], [f"tap {w.axis}" for w in windows]
        of_x: list[Hashable] = [*shared, "batch", *[label for pair in zip(places, taps) for label in pair], "in"]
        of_kernel, of_result = [*shared, *taps, "in", "out"], [*shared, "batch", *places, "out"]
        for window in reversed(windows):
            x = emit_one(window, x)
        return [contract(x, of_x, kernel, of_kernel, of_result, dtype)]

    def _as_multiplied(self, x: Value, dtype: DType) -> Value:
        """Converting the windows instead would store each element once for every tap."""
        x = as_factor(x, dtype)
        return ew.cast(x, BFLOAT16) if (self.precision, dtype) == ("bfloat16", FLOAT32) else x

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return product_rule(self, operands, tangents)

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        (x, kernel), cotangent = operands, present(cotangents[0])
        if isinstance(x, Linear):
            return [ew.as_cotangent(self._cotangent_of_input(cotangent, x.shape, known(kernel)), x.dtype), None]
        return [None, ew.as_cotangent(self._cotangent_of_kernel(cotangent, x), kernel.dtype)]

    def _cotangent_of_kernel(self, cotangent: Value, x: Value) -> Value:
        """The cotangent is the kernel here, so places trade roles with taps, and the batch with the channels."""
        x, windows = padded(x, self.windows)  # as in the forward pass, which has done it
        swapped = [SlidingWindow(w.axis, w.width, w.places, w.dilation, w.stride, w.start) for w in windows]
        batch, channels = self._batch_axis, x.rank - 1
        x = permute(x, [*range(batch), channels, *range(batch + 1, channels), batch])
        by_channel = emit_one(replace(self, windows=tuple(swapped)), x, move_axis(cotangent, batch, channels - 1))
        return move_axis(by_channel, batch, channels - 1)

    def _cotangent_of_input(self, cotangent: Value, shape: Shape, kernel: Value) -> Value:
        shared, count = self._batch_axis, len(self.windows)

        def gather(per_window: Sequence[Value], phases: Sequence[Phases]) -> Value:
            """The phases are further channels of the result."""
            taps = taps_of(kernel, phases, shared)
            *paired, inputs, outputs = range(shared, taps.rank)
            taps = permute(taps, [*range(shared), *paired[::2], outputs, *paired[1::2], inputs])
            kept, channels = taps.shape[: -count - 1], taps.shape[-count - 1 :]
            backwards = replace(self, windows=tuple(own.over_cotangent for own in phases))
            result = emit_one(backwards, per_window[0], reshape(taps, (*kept, product(channels))))
            result = reshape(result, (*result.shape[:-1], *channels))
            first = shared + 1
            interleaved = [first + axis + side for axis in range(count) for side in (0, count)]
            return permute(result, [*range(first), *interleaved, result.rank - 1])

        return gather_back([cotangent], self.windows, shape, gather)

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        if mapped[1]:
            windows = tuple(window.moved(1) for window in self.windows)
            return emit(replace(self, windows=windows), *map_all(operands, mapped, size))
        axis = self._batch_axis
        x = move_axis(operands[0], 0, axis)
        outer, both = x.shape[:axis], x.shape[axis : axis + 2]
        result = emit_one(self, reshape(x, (*outer, product(both), *x.shape[axis + 2 :])), operands[1])
        return [move_axis(reshape(result, (*outer, *both, *result.shape[axis + 1 :])), axis, 0)]
