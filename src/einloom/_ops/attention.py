"""Attention, and the two composites that keep its derivative fused.

Operands, where `shared` and `group` are any number of axes:

    q      [*shared, *group, queries, dim]
    k, v   [*shared, keys, dim], possibly in a narrower float than q
    limit  [*shared, *group, queries]         a query sees only the keys before its limit
    bias   [*shared, *group, queries, keys]   if `biased`: boolean, or added to the scores
    segments of the queries (like limit) and of the keys ([*shared, keys]), if `segmented`
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent
from einloom._ir.primitive import Composite, Labels, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.contraction import contract
from einloom._ops.reductions import reduce, reduce_sum
from einloom._ops.rules import known, present, require
from einloom._ops.shapes import broadcast, expand, iota, map_all, or_zeros
from einloom._ops.softmax import finite_peak
from einloom._storage.dtypes import BOOL, FLOAT32, FLOAT64, INT64, widens

T = TypeVar("T")


class Inputs(NamedTuple, Generic[T]):
    q: T
    k: T
    v: T
    limit: T
    bias: T | None
    segments: tuple[T, T] | None
    rest: Sequence[T]


@dataclass(frozen=True)
class AttentionFamily(Composite):
    scale: float
    biased: bool = False
    segmented: bool = False
    rounds_weights: bool = False  # a back end may round them to bfloat16 before they meet the values
    # What the further operands and the results are shaped like: q, k, or one number for each row of q.
    further: ClassVar[str] = ""
    gives: ClassVar[str] = "q"

    def unpack(self, operands: Sequence[T]) -> Inputs[T]:
        q, k, v, limit, *rest = operands
        bias = rest.pop(0) if self.biased else None
        segments = (rest.pop(0), rest.pop(0)) if self.segmented else None
        return Inputs(q, k, v, limit, bias, segments, rest)

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(self, *map_all(operands, mapped, size))

    def labels(self, q: TensorType, k: TensorType, *_: TensorType) -> Labels:
        rows, shared = range(len(q.shape) - 1), range(len(k.shape) - 2)
        like: dict[str, Sequence[Hashable]] = {"q": [*rows, None], "k": [*shared, None, None], "r": rows}
        like["s"] = [*shared, None]
        operands = "qkkr" + "q" * self.biased + "rs" * self.segmented + self.further
        return Labels([like[kind] for kind in operands], [like[kind] for kind in self.gives])

    def _output_type(self, operands: Sequence[TensorType]) -> TensorType:
        q, k, v, limit, bias, segments, _ = self.unpack(operands)
        rows, keys = q.shape[:-1], k.shape[:-1]
        fits = [
            2 <= len(k.shape) <= len(q.shape) and k.shape[:-2] == q.shape[: len(k.shape) - 2],
            k.shape[-1] == q.shape[-1] and v.shape[:-1] == keys and (limit.dtype, limit.shape) == (INT64, rows),
            q.dtype in (FLOAT32, FLOAT64) and all(x.dtype == q.dtype or widens(x.dtype, q.dtype) for x in (k, v)),
            bias is None or bias.shape == (*rows, keys[-1]),
            segments is None or [(s.dtype, s.shape) for s in segments] == [(INT64, rows), (INT64, keys)],
        ]
        require(all(fits), self, *operands)
        return TensorType(q.dtype, (*rows, v.shape[-1]))


class _Terms:
    """The products that the decompositions are made of."""

    def __init__(self, primitive: AttentionFamily, operands: Sequence[Value]) -> None:
        self.inputs = inputs = primitive.unpack(operands)
        self.scale = primitive.scale
        self.key_axis = inputs.q.rank - 1
        shared, rows = range(inputs.k.rank - 2), range(inputs.q.rank - 1)
        self._query, self._key, self._score = (*rows, "dim"), (*shared, "key", "dim"), (*rows, "key")
        self._longest = reduce("max", inputs.limit, rows[len(shared) :])
        self.q, self.k, self.v = inputs.q, self.filled(inputs.k), self.filled(inputs.v)

    def filled(self, x: Value) -> Value:
        """Keys or values with zeros where no query looks, since an unfilled cache may hold anything."""
        longest = broadcast(self._longest, x.shape, range(x.rank - 2))
        return ew.select(ew.less(iota(x.shape, x.rank - 2), longest), x, 0)

    def pairs(self, per_query: Value, per_key: Value) -> Value:
        return contract(per_query, self._query, per_key, self._key, self._score)

    def over_keys(self, per_pair: Value, per_key: Value) -> Value:
        return contract(per_pair, self._score, per_key, self._key, self._query)

    def over_queries(self, per_pair: Value, per_query: Value) -> Value:
        return contract(per_pair, self._score, per_query, self._query, self._key)

    def spread(self, per_query: Value, like: Value) -> Value:
        return expand(per_query, like.type, [self.key_axis])

    def scores(self) -> Value:
        inputs = self.inputs
        scores = ew.multiply(self.pairs(self.q, self.k), self.scale)
        visible = ew.less(iota(scores.shape, self.key_axis), self.spread(inputs.limit, scores))
        if inputs.segments is not None:
            of_keys = broadcast(inputs.segments[1], scores.shape, (*range(self.k.rank - 2), self.key_axis))
            visible = ew.bitwise_and(visible, ew.equal(self.spread(inputs.segments[0], scores), of_keys))
        if inputs.bias is not None and inputs.bias.dtype == BOOL:
            visible = ew.bitwise_and(visible, inputs.bias)
        elif inputs.bias is not None:
            scores = ew.add(scores, ew.cast(inputs.bias, scores.dtype))
        return ew.select(visible, scores, -np.inf)

    def probabilities(self, logsumexp: Value) -> Value:
        scores = self.scores()
        return ew.exp(ew.subtract(scores, self.spread(logsumexp, scores)))


class AttentionWithLogSumExp(AttentionFamily):
    """Also gives each row's logsumexp (0 for an empty row), from which the backward pass rebuilds the scores."""

    name = "attention_with_logsumexp"
    gives = "qr"

    def infer(self, *operands: TensorType) -> list[TensorType]:
        output = self._output_type(operands)
        return [output, replace(output, shape=output.shape[:-1])]

    def decompose(self, *operands: Value) -> Sequence[Value]:
        terms = _Terms(self, operands)
        scores = terms.scores()
        peak = finite_peak(scores, [terms.key_axis])
        weights = ew.exp(ew.subtract(scores, terms.spread(peak, scores)))
        mass = reduce_sum(weights, [terms.key_axis])
        mass = ew.select(ew.equal(mass, 0), 1, mass)
        return terms.over_keys(ew.divide(weights, terms.spread(mass, weights)), terms.v), ew.add(peak, ew.log(mass))


class Attention(AttentionFamily):
    name = "attention"

    def infer(self, *operands: TensorType) -> TensorType:
        return self._output_type(operands)

    def decompose(self, *operands: Value) -> Sequence[Value]:
        return emit(AttentionWithLogSumExp(**vars(self)), *operands)[:1]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        output, logsumexp = emit(AttentionWithLogSumExp(**vars(self)), *operands)
        parts = []
        if any(tangent is not None for tangent in tangents[:3]):
            dense = [or_zeros(tangent, x.type) for tangent, x in zip(tangents[:3], operands)]
            parts.append(emit_one(AttentionTangent(**vars(self)), *operands, output, logsumexp, *dense))
        if (of_bias := self.unpack(tangents).bias) is not None:
            terms = _Terms(self, operands)
            parts.append(_from_scores(terms, terms.probabilities(logsumexp), output, ew.cast(of_bias, output.dtype)))
        return [output], [ew.total(parts)]


def _from_scores(terms: _Terms, probabilities: Value, output: Value, of_scores: Value) -> Value:
    """The output's tangent that follows from a tangent of the scores."""
    weighted = ew.scale(of_scores, probabilities)
    drift = terms.spread(reduce_sum(weighted, [terms.key_axis]), output)
    return ew.subtract(terms.over_keys(weighted, terms.v), ew.scale(drift, output))


class AttentionTangent(AttentionFamily):
    """Further operands: the output, the logsumexp, and the tangents of q, k and v, in which it is linear."""

    name = "attention_tangent"
    further = "qrqkk"

    def infer(self, *operands: TensorType) -> TensorType:
        return self._output_type(operands)

    def decompose(self, *operands: Value) -> Sequence[Value]:
        terms = _Terms(self, operands)
        output, logsumexp, dq, dk, dv = terms.inputs.rest
        probabilities = terms.probabilities(logsumexp)
        of_scores = ew.multiply(ew.add(terms.pairs(dq, terms.k), terms.pairs(terms.q, terms.filled(dk))), self.scale)
        of_values = terms.over_keys(probabilities, terms.filled(dv))
        return [ew.add(_from_scores(terms, probabilities, output, of_scores), of_values)]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        residuals = [known(operand) for operand in operands[:-3]]
        gradients = emit(AttentionGradient(**vars(self)), *residuals, present(cotangents[0]))
        return [*[None] * len(residuals), *[ew.cast(g, x.dtype) for g, x in zip(gradients, operands[-3:])]]


class AttentionGradient(AttentionFamily):
    """Further operands: the output, the logsumexp and the output's cotangent. Gives the cotangents of q, k and v."""

    name = "attention_gradient"
    further, gives = "qrq", "qkk"

    def infer(self, *operands: TensorType) -> list[TensorType]:
        dtype = self._output_type(operands).dtype
        return [replace(operand, dtype=dtype) for operand in operands[:3]]

    def decompose(self, *operands: Value) -> Sequence[Value]:
        terms = _Terms(self, operands)
        output, logsumexp, cotangent = terms.inputs.rest
        probabilities = terms.probabilities(logsumexp)
        drift = terms.spread(reduce_sum(ew.multiply(cotangent, output), [terms.key_axis]), probabilities)
        of_scores = ew.scale(ew.subtract(terms.pairs(cotangent, terms.v), drift), probabilities)
        of_scores = ew.multiply(of_scores, self.scale)
        return (
            terms.over_keys(of_scores, terms.k),
            terms.over_queries(of_scores, terms.q),
            terms.over_queries(probabilities, cotangent),
        )
