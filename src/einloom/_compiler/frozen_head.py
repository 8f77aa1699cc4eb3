"""The gradient of a large cross-entropy whose head is not trained, as under LoRA, without computing logits twice.

Each row's loss then depends on that row of the input alone, and its slope is the head's rows weighted by the softmax,
less the target's row. So the forward pass adds the slope up as it goes, with a running maximum as in attention.
A temperature or a soft cap on the logits only weighs each row by its own slope as well.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeGuard

from einloom._control.recompute import Call
from einloom._ir.builder import build, emit, emit_one, replay
from einloom._ir.graph import Graph
from einloom._ir.primitive import Primitive, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.contraction import Contract, contract
from einloom._ops.indexing import Gather
from einloom._ops.reductions import reduce, reduce_sum
from einloom._passes.forward import push_forward
from einloom._records import record
from einloom._storage.dtypes import BFLOAT16, HALVES, float_limits


def is_head(product: Primitive) -> TypeGuard[Contract]:
    """Whether it is `[*rows, embed]` times a matrix, with the classes last."""
    if not isinstance(product, Contract) or product.dtype in HALVES:
        return False
    own = product.left[-1:] + product.result[-1]
    return product.left[:-1] == product.result[:-1] and len(own) == 2 and product.right in (own, own[::-1])


class LossWithSlope(Call):
    """One operation, or transposing would put the slope off until the backward pass, and keep all logits for it."""

    name = "loss_with_slope"


@record
class HeadLoss(Call):
    """Of an input, a head, targets and any numbers that `finish` takes. `body` is the loss, for every other purpose."""

    name = "head_loss"
    product: Contract
    windows: tuple[range, ...]
    finish: Graph  # from one element of the product, and those numbers, to a logit

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        if tangents[0] is None or any(tangent is not None for tangent in tangents[1:]):
            return push_forward(self.body, operands, tangents)
        unnamed = [shapes.rename(operand, None) for operand in operands]
        loss, slope = emit(LossWithSlope(build(self._with_slope, types_of(unnamed))), *unnamed)
        change = reduce_sum(ew.scale(ew.cast(shapes.rename(tangents[0], None), loss.dtype), slope), [loss.rank])
        names = self.body.outputs[0].names
        return [shapes.rename(loss, names)], [shapes.rename(change, names)]

    def _with_slope(self, x: Value, head: Value, targets: Value, *numbers: Value) -> tuple[Value, Value]:
        product, precision, last = self.product, self.product.derivative_precision, targets.rank
        axis = product.right.index(product.result[-1])

        def spread(per_row: Value, like: Value) -> Value:
            return shapes.expand(per_row, like.type, [last])

        # The shift is the running maximum, kept finite.
        largest = float(float_limits(product.dtype).max)
        shift = shapes.full(-largest, TensorType(product.dtype, targets.shape))
        sums, summaries = shapes.full(0, TensorType(product.dtype, x.shape)), []
        for window in self.windows:
            chunk = shapes.narrow(head, axis, window.start, len(window))
            logits, steepness = self._finished(emit_one(product, x, chunk), numbers)
            places = ew.subtract(targets, window.start)
            peak = ew.stop_gradient(reduce("max", logits, [last]))
            before, shift = shift, ew.minimum(ew.maximum(shift, peak), largest)
            # The target stays out of the sums, or a confident row's slope would drown in their rounding.
            is_target = ew.equal(shapes.iota(logits.shape, last), spread(places, logits))
            weights = ew.select(is_target, 0, ew.exp(ew.subtract(logits, spread(shift, logits))))
            at_target = [ew.select(is_target, each, 0) for each in (logits, steepness)]
            summaries.append([shift, *[reduce_sum(terms, [last]) for terms in (weights, *at_target)]])
            pulled = ew.scale(weights, steepness)
            weighted = contract(pulled, product.result, chunk, product.right, product.left, None, precision)
            sums = ew.add(ew.multiply(sums, spread(ew.exp(ew.subtract(before, shift)), sums)), weighted)
        # A running total would draw each chunk's sums away from its other work, into a further pass over the logits.
        shifts, masses, picks, steepnesses = map(shapes.stack, zip(*summaries))
        decays = ew.exp(ew.subtract(shifts, shapes.expand(shift, shifts.type, [0])))
        others, picked = reduce_sum(ew.multiply(masses, decays), [0]), reduce_sum(picks, [0])
        mass = ew.add(others, ew.exp(ew.subtract(picked, shift)))
        wanted = emit_one(Gather(0), shapes.move_axis(head, axis, 0), spread(targets, x))
        wanted = ew.cast(ew.cast(wanted, BFLOAT16) if precision == "bfloat16" else wanted, product.dtype)
        of_wanted = ew.multiply(others, reduce_sum(steepnesses, [0]))
        slope = ew.divide(ew.subtract(sums, ew.multiply(wanted, spread(of_wanted, x))), spread(mass, x))
        return ew.add(ew.subtract(shift, picked), ew.log(mass)), slope

    def _finished(self, products: Value, numbers: Sequence[Value]) -> tuple[Value, Value]:
        """The logits, and the slope of each in its product."""

        def finish(products: Value, *numbers: Value) -> list[Value]:
            spread = [shapes.broadcast(number, products.shape, ()) for number in numbers]
            return replay(self.finish, [products, *spread])

        operands, ones = [products, *numbers], shapes.full(1, products.type)
        graph = build(finish, types_of(operands))
        (logits,), (slopes,) = push_forward(graph, operands, [ones, *[None] * len(numbers)])
        return logits, shapes.or_zeros(slopes, logits.type)
