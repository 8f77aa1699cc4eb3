"""Softmax and its relatives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent
from einloom._ir.primitive import Composite, Tangents
from einloom._ir.types import TensorType, select_axes
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.indexing import Gather
from einloom._ops.reductions import reduce, reduce_sum
from einloom._ops.rules import other_axes, present, shifted
from einloom._ops.shapes import expand, iota, map_all
from einloom._records import record


def finite_peak(x: Value, axes: Sequence[int]) -> Value:
    """The maximum, or 0 where it is infinite: what to subtract before `exp`."""
    return finite_or_zero(ew.stop_gradient(reduce("max", x, axes)))


def finite_or_zero(peak: Value) -> Value:
    return ew.select(ew.equal(ew.absolute(peak), np.inf), 0, peak)


def _centred(x: Value, axes: Sequence[int]) -> Value:
    return ew.subtract(x, expand(ew.stop_gradient(reduce("max", x, axes)), x.type, axes))


def _spread_sum(x: Value, axes: Sequence[int]) -> Value:
    return expand(reduce_sum(x, axes), x.type, axes)


@record
class _OverAxes(Composite):
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return x

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(replace(self, axes=shifted(self.axes)), *operands)


class Softmax(_OverAxes):
    name = "softmax"

    def decompose(self, x: Value) -> Sequence[Value]:
        weights = ew.exp(_centred(x, self.axes))
        return [ew.divide(weights, _spread_sum(weights, self.axes))]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        result = emit_one(self, *operands)
        weighted = ew.scale(present(tangents[0]), result)
        return [result], [ew.subtract(weighted, ew.scale(_spread_sum(weighted, self.axes), result))]


class LogSoftmax(_OverAxes):
    name = "log_softmax"

    def decompose(self, x: Value) -> Sequence[Value]:
        centred = _centred(x, self.axes)
        return [ew.subtract(centred, expand(ew.log(reduce_sum(ew.exp(centred), self.axes)), x.type, self.axes))]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        result, tangent = emit_one(self, *operands), present(tangents[0])
        return [result], [ew.subtract(tangent, _spread_sum(ew.scale(tangent, ew.exp(result)), self.axes))]


class LogSumExp(_OverAxes):
    name = "logsumexp"

    def infer(self, x: TensorType) -> TensorType:
        return select_axes(x, other_axes(len(x.shape), self.axes))

    def decompose(self, x: Value) -> Sequence[Value]:
        peak, mass = peak_and_mass(x, self.axes)
        return [ew.add(peak, ew.log(mass))]


def peak_and_mass(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """`m` and `s` such that the sum of `exp(x)` is `exp(m) * s`."""
    peak = finite_peak(x, axes)
    return peak, reduce_sum(ew.exp(ew.subtract(x, expand(peak, x.type, axes))), axes)


def pick(logits: Value, targets: Value) -> Value:
    """Each row's logit at its target, or 0 if there is none. Unlike a gather, its gradient needs no scatter."""
    last = logits.rank - 1
    chosen = ew.equal(iota(logits.shape, last, logits.names), expand(targets, logits.type, [last]))
    return reduce_sum(ew.select(chosen, logits, 0), [last])


@record
class CrossEntropy(Composite):
    """The loss of each row of logits, whose last axis is the classes, for targets that are in range."""

    name = "cross_entropy"

    def infer(self, logits: TensorType, targets: TensorType) -> TensorType:
        return replace(Gather(len(targets.shape)).infer(logits, targets), dtype=logits.dtype)

    def decompose(self, logits: Value, targets: Value) -> Sequence[Value]:
        peak, mass = peak_and_mass(logits, [logits.rank - 1])
        return [ew.add(ew.subtract(peak, pick(logits, targets)), ew.log(mass))]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(self, *map_all(operands, mapped, size))
