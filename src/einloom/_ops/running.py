"""Products along an axis, and the recurrence that their derivatives need. None divides, so zeros are like any number.

The CPU walks the axis once, in order. The decompositions take a logarithmic number of parallel steps instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from einloom._integers import ceil_div
from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent, minimum, upper_bound
from einloom._ir.primitive import Composite, Labels, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.reducing import accumulator
from einloom._ops.reductions import reduce_sum
from einloom._ops.rules import all_but, known, present, require
from einloom._ops.shapes import concat, flip, full, map_all, narrow, reshape, with_extent
from einloom._records import record
from einloom._storage.dtypes import BOOL, HALVES, Array


@record
class AlongAxis(Composite):
    axis: int  # negative, so that a batch axis in front does not move it
    keeps_length: ClassVar[bool] = True

    def infer(self, *operands: TensorType) -> TensorType:
        x = operands[0]
        alike = all((other.dtype, other.shape) == (x.dtype, x.shape) for other in operands)
        require(alike and -len(x.shape) <= self.axis < 0 and x.dtype not in (BOOL, *HALVES), self, *operands)
        return x if self.keeps_length else with_extent(x, len(x.shape) + self.axis, 1)

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(self, *map_all(operands, mapped, size))

    def labels(self, *operands: TensorType) -> Labels:
        return all_but(len(operands[0].shape) + self.axis, *operands)


class CumulativeProduct(AlongAxis):
    name = "cumprod"

    def reference(self, x: Array) -> Array:
        return np.cumprod(x, self.axis, accumulator(x.dtype)).astype(x.dtype, copy=False)

    def decompose(self, x: Value) -> Sequence[Value]:
        along = x.rank + self.axis
        for distance in _powers_of_two_below(x.shape[along]):
            x = ew.multiply(_delayed(x, along, 1, distance), x)
        return [x]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        (x,), products = operands, emit_one(self, *operands)
        changes = ew.scale(present(tangents[0]), _delayed(products, x.rank + self.axis, 1))
        return [products], emit(ScaledSums(self.axis), changes, x)


class ProductAlong(AlongAxis):
    """The axis stays, with one element."""

    name = "prod"
    keeps_length = False

    def reference(self, x: Array) -> Array:
        return np.asarray(np.prod(x, self.axis, accumulator(x.dtype), keepdims=True)).astype(x.dtype, copy=False)

    def decompose(self, x: Value) -> Sequence[Value]:
        along = x.rank + self.axis
        length, one = x.shape[along], full(1, with_extent(x.type, along, 1))
        for distance in _powers_of_two_below(length):
            pairs = ceil_div(length, 2 * distance)
            even = x if x.shape[along] == 2 * pairs else concat([x, one], along)
            x = ew.multiply(narrow(even, along, 0, pairs, 2), narrow(even, along, 1, pairs, 2))
        return [x if x.shape[along] == 1 else narrow(concat([x, one], along), along, 0, 1)]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        (x,), result = operands, emit_one(self, *operands)
        along = x.rank + self.axis

        def of_earlier(factors: Value) -> Value:
            return emit_one(CumulativeProduct(self.axis), _delayed(factors, along, 1))

        of_others = ew.scale(of_earlier(x), flip(of_earlier(flip(x, along)), along))
        change = reduce_sum(ew.scale(present(tangents[0]), of_others), [along])
        return [result], [reshape(change, result.shape, result.names)]


class ScaledSums(AlongAxis):
    """`sums[i] = scale(sums[i - 1], factors[i]) + terms[i]`, from zero. It is linear in `terms`."""

    name = "scaled_sums"

    def decompose(self, terms: Value, factors: Value) -> Sequence[Value]:
        along = terms.rank + self.axis
        for distance in _powers_of_two_below(terms.shape[along]):
            terms = ew.add(ew.scale(_delayed(terms, along, 0, distance), factors), terms)
            factors = ew.scale(_delayed(factors, along, 1, distance), factors)
        return [terms]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        sums, (of_terms, of_factors) = emit_one(self, *operands), tangents
        if of_factors is not None:
            of_factors = ew.scale(of_factors, _delayed(sums, sums.rank + self.axis, 0))
        return [sums], emit(self, present(ew.total([of_terms, of_factors])), operands[1])

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        cotangent, factors = present(cotangents[0]), known(operands[1])
        along = factors.rank + self.axis
        backwards = emit_one(self, flip(cotangent, along), _delayed(flip(factors, along), along, 0))
        return [flip(backwards, along), None]


def _powers_of_two_below(length: Extent) -> Iterator[int]:
    return (1 << power for power in range(max(upper_bound(length) - 1, 0).bit_length()))


def _delayed(x: Value, axis: int, filler: int, distance: int = 1) -> Value:
    """Each element moved `distance` further along `axis`."""
    gap = minimum(x.shape[axis], distance)
    return concat([full(filler, with_extent(x.type, axis, gap)), narrow(x, axis, 0, x.shape[axis] - gap)], axis)
