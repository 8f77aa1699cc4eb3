"""Pooling: a reduction over the taps of windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent, product
from einloom._ir.primitive import Composite, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.reductions import reduce, reduce_sum
from einloom._ops.rules import LinearMap, known, other_axes, present
from einloom._ops.shapes import broadcast, expand, iota, map_all, reshape
from einloom._ops.windows import Phases, SlidingWindow, gather_back, slide, tap_axes, taps_of, with_places
from einloom._records import record
from einloom._storage.dtypes import INT32


@record
class _Pooling(Composite):
    windows: tuple[SlidingWindow, ...]

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return TensorType(x.dtype, with_places(x.shape, self.windows))

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        windows = tuple(window.moved(1) for window in self.windows)
        return emit(replace(self, windows=windows), *map_all(operands, mapped, size))

    def _tap_numbers(self) -> Value:
        widths = tuple(window.width for window in self.windows)
        return reshape(ew.cast(iota((product(widths),), 0), INT32), widths)

    def _tap_numbers_in(self, taps: Value) -> Value:
        return broadcast(self._tap_numbers(), taps.shape, tap_axes(self.windows))


class MaxPool(_Pooling):
    """As in PyTorch, the first of the taps that tie has all of the derivative."""

    name = "max_pool"

    def decompose(self, x: Value) -> Sequence[Value]:
        return [reduce("max", slide(x, self.windows), tap_axes(self.windows))]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        result, taps, axes = emit_one(self, *operands), slide(operands[0], self.windows), tap_axes(self.windows)
        wins = ew.bitwise_or(ew.equal(taps, expand(result, taps.type, axes)), ew.not_equal(taps, taps))
        beyond_all = product(window.width for window in self.windows)
        chosen = reduce("min", ew.select(wins, self._tap_numbers_in(taps), beyond_all), axes)
        return [result], emit(SumPool(self.windows), present(tangents[0]), chosen)


class SumPool(_Pooling, LinearMap):
    """Of all taps, or with a second operand only of the one in each window whose number that gives."""

    name = "sum_pool"

    def decompose(self, x: Value, chosen: Value | None = None) -> Sequence[Value]:
        taps, axes = slide(x, self.windows), tap_axes(self.windows)
        if chosen is not None:
            taps = ew.select(ew.equal(self._tap_numbers_in(taps), expand(chosen, taps.type, axes)), taps, 0)
        return [reduce_sum(taps, axes)]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        per_window = [present(cotangents[0]), *map(known, operands[1:])]
        return [gather_back(per_window, self.windows, operands[0].shape, self._gathered), *[None] * len(operands[1:])]

    def _gathered(self, per_window: Sequence[Value], phases: Sequence[Phases]) -> Value:
        """Each axis is `[round, window, phase]` on the way, and the windows are summed."""
        windows = [own.over_cotangent for own in phases]
        window_axes = [axis + earlier for earlier, axis in enumerate(tap_axes(windows))]
        phase_axes = [axis + 1 for axis in window_axes]
        slid = [slide(x, windows) for x in per_window]
        shape = list(slid[0].shape)
        for axis, own in zip(phase_axes, phases):
            shape.insert(axis, own.size)
        terms, *chosen = [broadcast(x, tuple(shape), other_axes(len(shape), phase_axes)) for x in slid]
        if chosen:
            numbers = broadcast(taps_of(self._tap_numbers(), phases, 0), terms.shape, sorted(window_axes + phase_axes))
            terms = ew.select(ew.equal(numbers, chosen[0]), terms, 0)
        return reduce_sum(terms, window_axes)
