"""The gradient of a large cross-entropy whose head is not trained, as under LoRA, without computing logits twice.

Each row's loss then depends on that row of the input alone, and its slope is the head's rows weighted by the softmax,
less the target's row. So the forward pass adds the slope up as it goes, with a running maximum as in attention.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

from einloom._control.recompute import Call
from einloom._ir.builder import build, emit, emit_one
from einloom._ir.primitive import Primitive, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.contraction import Contract, contract
from einloom._ops.indexing import Gather
from einloom._ops.reductions import reduce, reduce_sum
from einloom._ops.softmax import finite_or_zero, pick
from einloom._passes.forward import push_forward
from einloom._storage.dtypes import BFLOAT16, HALVES


def is_head(product: Primitive) -> TypeGuard[Contract]:
    """Whether it is `[*rows, embed]` times a matrix, with the classes last."""
    if not isinstance(product, Contract) or product.dtype in HALVES:
        return False
    own = product.left[-1:] + product.result[-1]
    return product.left[:-1] == product.result[:-1] and len(own) == 2 and product.right in (own, own[::-1])


class LossWithSlope(Call):
    """One operation, or transposing would put the slope off until the backward pass, and keep all logits for it."""

    name = "loss_with_slope"


@dataclass(frozen=True)
class HeadLoss(Call):
    """Of an input, a head and targets. `body` is the loss, for every other purpose."""

    name = "head_loss"
    product: Contract
    windows: tuple[range, ...]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        if tangents[0] is None or tangents[1] is not None:
            return push_forward(self.body, operands, tangents)
        unnamed = [shapes.rename(operand, None) for operand in operands]
        loss, slope = emit(LossWithSlope(build(self._with_slope, types_of(unnamed))), *unnamed)
        change = reduce_sum(ew.scale(ew.cast(shapes.rename(tangents[0], None), loss.dtype), slope), [loss.rank])
        names = self.body.outputs[0].names
        return [shapes.rename(loss, names)], [shapes.rename(change, names)]

    def _with_slope(self, x: Value, head: Value, targets: Value) -> tuple[Value, Value]:
        product, precision, last = self.product, self.product.derivative_precision, targets.rank
        axis = product.right.index(product.result[-1])

        def spread(per_row: Value, like: Value) -> Value:
            return shapes.expand(per_row, like.type, [last])

        rows = TensorType(product.dtype, targets.shape)
        peak, picked, others = shapes.full(-math.inf, rows), shapes.full(0, rows), shapes.full(0, rows)
        sums = shapes.full(0, TensorType(product.dtype, x.shape))
        for window in self.windows:
            chunk = shapes.narrow(head, axis, window.start, len(window))
            logits, places = emit_one(product, x, chunk), ew.subtract(targets, window.start)
            before, peak = peak, ew.maximum(peak, ew.stop_gradient(reduce("max", logits, [last])))
            shift = finite_or_zero(peak)
            # The target stays out of the sums, or a confident row's slope would drown in their rounding.
            is_target = ew.equal(shapes.iota(logits.shape, last), spread(places, logits))
            weights = ew.select(is_target, 0, ew.exp(ew.subtract(logits, spread(shift, logits))))
            weighted = contract(weights, product.result, chunk, product.right, product.left, None, precision)
            decay, picked = ew.exp(ew.subtract(before, shift)), ew.add(picked, pick(logits, places))
            others = ew.add(ew.multiply(others, decay), reduce_sum(weights, [last]))
            sums = ew.add(ew.multiply(sums, spread(decay, sums)), weighted)
        mass = ew.add(others, ew.exp(ew.subtract(picked, shift)))
        wanted = emit_one(Gather(0), shapes.move_axis(head, axis, 0), spread(targets, x))
        wanted = ew.cast(ew.cast(wanted, BFLOAT16) if precision == "bfloat16" else wanted, product.dtype)
        slope = ew.divide(ew.subtract(sums, ew.multiply(wanted, spread(others, x))), spread(mass, x))
        return ew.add(ew.subtract(shift, picked), ew.log(mass)), slope
