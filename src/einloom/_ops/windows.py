"""Windows that slide along an axis. They are a view, which convolution contracts and pooling reduces.

Going back, each element gathers from the windows that hold it, so nothing is scattered. With a stride of 2 and a width
of 3, elements come in two phases:

    element    0     1     2        3     4        phase 0 gathers two taps, of neighbouring windows
    window 0   t0    t1    t2                      phase 1 gathers one
    window 1               t0       t1    t2

So each phase slides a window of its own over the cotangent, with a stride of 1, and the results are interleaved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from einloom._integers import ceil_div
from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent, Shape, maximum, static_shape
from einloom._ir.primitive import Labels, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.indexing import Gather
from einloom._ops.rules import LinearMap, require
from einloom._ops.shapes import Pad, broadcast, concat, flip, iota, narrow, reshape
from einloom._records import record
from einloom._storage.dtypes import Array


@record
class SlidingWindow(LinearMap):
    """Replaces `axis` by `[places, width]`, whose element `[p, t]` is the one at `start + p * stride + t * dilation`.

    As an operation it stays inside the axis. `slide` also takes one that does not, and adds zeros first.
    """

    name = "window"
    axis: int
    places: Extent
    width: Extent
    stride: int = 1
    dilation: int = 1
    start: Extent = 0

    @property
    def stop(self) -> Extent:
        """Just after the last tap of the last window."""
        return self.start + (self.places - 1) * self.stride + (self.width - 1) * self.dilation + 1

    def moved(self, axes: int) -> SlidingWindow:
        return replace(self, axis=self.axis + axes)

    def infer(self, x: TensorType) -> TensorType:
        ends = static_shape((self.start, self.stop, x.shape[self.axis]))
        is_empty = 0 in (self.places, self.width)
        require(ends is None or is_empty or (ends[0] >= 0 and ends[1] <= ends[2]), self, x)
        return TensorType(x.dtype, (*x.shape[: self.axis], self.places, self.width, *x.shape[self.axis + 1 :]))

    def reference(self, x: Array) -> Array:
        shape: Any = self.infer(TensorType(x.dtype, x.shape)).shape
        rest = x[(*[slice(None)] * self.axis, slice(self.start, None))]
        windows: Array = np.lib.stride_tricks.as_strided(_as_bytes(rest), shape, self.strides(x.strides))
        return windows.view(x.dtype)

    def strides(self, of_operand: Sequence[Any]) -> tuple[Any, ...]:
        step = of_operand[self.axis]
        return (*of_operand[: self.axis], step * self.stride, step * self.dilation, *of_operand[self.axis + 1 :])

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        grid, shape = (self.places, self.width), self.infer(operands[0].type).shape
        offsets = ew.add(ew.multiply(iota(grid, 0), self.stride), ew.multiply(iota(grid, 1), self.dilation))
        positions = broadcast(ew.add(offsets, self.start), shape, (self.axis, self.axis + 1))
        return Gather(self.axis).transpose(cotangents, [operands[0], positions])[:1]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(self.moved(1), *operands)

    def labels(self, x: TensorType) -> Labels:
        before, after = range(self.axis), range(self.axis + 1, len(x.shape))
        return Labels([[*before, None, *after]], [[*before, None, None, *after]])


def _as_bytes(x: Array) -> Array:
    """`as_strided` goes through NumPy's array interface, which cannot name bfloat16."""
    return x.view(f"V{x.itemsize}")


def places_that_fit(length: Extent, width: Extent, stride: int, dilation: int = 1) -> Extent:
    span = (width - 1) * dilation + 1
    return maximum(length - span + stride, 0) // stride


def with_places(shape: Shape, windows: Sequence[SlidingWindow]) -> Shape:
    """The shape that has one element for each window."""
    places = {window.axis: window.places for window in windows}
    return tuple(places.get(axis, extent) for axis, extent in enumerate(shape))


def padded(x: Value, windows: Sequence[SlidingWindow]) -> tuple[Value, list[SlidingWindow]]:
    """`x` with zeros wherever the windows leave it, and the same windows on that."""
    inside = []
    for window in windows:
        length = x.shape[window.axis]
        before, after = maximum(-window.start, 0), maximum(window.stop - length, 0)
        if (before, after) != (0, 0):
            x = emit_one(Pad(window.axis, before, before + length + after), x)
        inside.append(replace(window, start=window.start + before))
    return x, inside


def slide(x: Value, windows: Sequence[SlidingWindow]) -> Value:
    """The windows, which are in the order of their axes. Each axis is followed by its taps; see `tap_axes`."""
    x, inside = padded(x, windows)
    for window in reversed(inside):
        x = emit_one(window, x)
    return x


def tap_axes(windows: Sequence[SlidingWindow]) -> list[int]:
    return [window.axis + earlier + 1 for earlier, window in enumerate(windows)]


class Phases(NamedTuple):
    """Neighbouring phases along one axis, whose elements all gather as many taps."""

    over_cotangent: SlidingWindow
    # At `[j, phase]`, the tap that a phase takes from the `j`-th of its windows, counting backwards.
    over_taps: SlidingWindow

    @property
    def size(self) -> Extent:
        return self.over_taps.width

    def after(self, zeros: Extent) -> Phases:
        """For a cotangent that has been padded."""
        return self._replace(over_cotangent=replace(self.over_cotangent, start=self.over_cotangent.start + zeros))


def taps_of(kernel: Value, phases: Sequence[Phases], first_axis: int) -> Value:
    """Each axis of taps becomes two: the position in `over_cotangent`, and the phase."""
    windows = [replace(own.over_taps, axis=axis) for axis, own in enumerate(phases, first_axis)]
    for window in reversed(windows):
        kernel = flip(emit_one(window, kernel), window.axis) if window.places != 0 else emit_one(window, kernel)
    return kernel


Gathering = Callable[[Sequence[Value], Sequence[Phases]], Value]


def gather_back(
    per_window: Sequence[Value], windows: Sequence[SlidingWindow], shape: Shape, gather: Gathering
) -> Value:
    """A cotangent of `shape` for what the windows slid over, from tensors that have an element for each window.

    `gather` gives that of some phases along each axis. It has `[over_cotangent.places, size]` in place of the axis.
    """
    simple = []
    for window in windows:
        if not _has_phases(window):
            spaced = Pad(window.axis, 0, window.places * window.stride, window.stride)
            per_window = [emit_one(spaced, x) for x in per_window]
            window = replace(window, places=spaced.size, stride=1)
        simple.append(window)
    along_axes = [_phases(window, shape[window.axis]) for window in simple]
    widest = [own[0].over_cotangent for own in along_axes]
    per_window = [padded(x, widest)[0] for x in per_window]  # once for all phases
    along_axes = [[phases.after(maximum(-first.start, 0)) for phases in own] for own, first in zip(along_axes, widest)]

    def joined(chosen: list[Phases]) -> Value:
        if len(chosen) == len(simple):
            return gather(per_window, chosen)
        return concat([joined([*chosen, phases]) for phases in along_axes[len(chosen)]], tap_axes(simple)[len(chosen)])

    rounds = {window.axis: own[0].over_cotangent.places * window.stride for window, own in zip(simple, along_axes)}
    result = reshape(joined([]), tuple(rounds.get(axis, extent) for axis, extent in enumerate(shape)))
    for window in simple:
        result = narrow(result, window.axis, -window.start - _first_round(window) * window.stride, shape[window.axis])
    return result


def _has_phases(window: SlidingWindow) -> bool:
    """If not, zeros go between the cotangent's elements, which makes the stride 1."""
    return window.stride == 1 or (window.dilation == 1 and static_shape((window.start, window.width)) is not None)


def _first_round(window: SlidingWindow) -> Extent:
    """A round has one element of each phase. This one holds the first of the axis."""
    return -window.start // window.stride


def _phases(window: SlidingWindow, length: Extent) -> list[Phases]:
    stride, first_round = window.stride, _first_round(window)
    rounds = ceil_div(length - window.start - first_round * stride, stride)
    fewest_taps = window.width // stride
    with_one_more = window.width - fewest_taps * stride

    def phases(first: Extent, count: Extent, taps: Extent) -> Phases:
        start = first_round - (taps - 1) * window.dilation
        over_cotangent = SlidingWindow(window.axis, rounds, taps, 1, window.dilation, start)
        return Phases(over_cotangent, SlidingWindow(0, taps, count, stride, 1, first))

    both = phases(0, with_one_more, fewest_taps + 1), phases(with_one_more, stride - with_one_more, fewest_taps)
    return [own for own in both if own.size != 0]
