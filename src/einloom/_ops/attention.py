"""Attention, and the two composites that keep its derivative fused.

Operands, where `shared` and `group` are any number of axes:

    q      [*shared, *group, queries, dim]
    k, v   [*shared, keys, dim], possibly in a narrower float than q
    limit  [*shared, *group, queries]         a query sees only the keys before its limit
    start  like limit                         if `windowed`: and none before its start
    sinks  like limit, in q's dtype           if `has_sinks`: one more score, of a key without a value
    bias   [*shared, *group, queries, keys]   if `biased`: boolean, or added to the scores
    segments of the queries (like limit) and of the keys ([*shared, keys]), if `segmented`
    reads                                     of the `score` graph, if there is one: see `score_graph`
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent
from einloom._ir.graph import Graph
from einloom._ir.primitive import Composite, Labels, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.contraction import contract
from einloom._ops.indexing import Gather, Scatter
from einloom._ops.reductions import reduce, reduce_sum
from einloom._ops.rules import known, present, require
from einloom._ops.score_graph import ReadSide, Rescoring
from einloom._ops.scoring import ScoreFunction
from einloom._ops.shapes import broadcast, expand, full, iota, map_all, or_zeros
from einloom._ops.softmax import finite_or_zero
from einloom._records import record
from einloom._storage.dtypes import BOOL, FLOAT32, FLOAT64, INT64, widens

T = TypeVar("T")


class Segments(NamedTuple, Generic[T]):
    of_queries: T
    of_keys: T


class AttentionOperands(NamedTuple, Generic[T]):
    """Values, or anything else that each operand has one of, such as its type."""

    q: T
    k: T
    v: T
    limit: T
    start: T | None = None
    sinks: T | None = None
    bias: T | None = None
    segments: Segments[T] | None = None
    reads: Sequence[T] = ()
    further: Sequence[T] = ()  # the TangentOperands or GradientOperands of those primitives

    def in_order(self) -> list[T]:
        """As the primitive takes them. `AttentionFamily.unpack` is the way back."""
        optional = [operand for operand in (self.start, self.sinks, self.bias) if operand is not None]
        return [self.q, self.k, self.v, self.limit, *optional, *(self.segments or ()), *self.reads, *self.further]


class TangentOperands(NamedTuple, Generic[T]):
    output: T
    logsumexp: T
    dq: T
    dk: T
    dv: T


class GradientOperands(NamedTuple, Generic[T]):
    output: T
    logsumexp: T
    cotangent: T  # of the output


_AxisLabels: TypeAlias = Sequence[Hashable]


class _Shapes(NamedTuple):
    """The labels of each shape that occurs. The keys and the features are never cut."""

    like_q: _AxisLabels
    like_k: _AxisLabels
    per_query: _AxisLabels
    per_key: _AxisLabels

    def of_read(self, side: ReadSide) -> _AxisLabels:
        return self.per_query if side == "query" else self.per_key


@record
class AttentionFamily(Composite):
    scoring: ScoreFunction
    windowed: bool = False
    has_sinks: bool = False
    biased: bool = False
    segmented: bool = False
    rounds_weights: bool = False  # a back end may round them to bfloat16 before they meet the values
    score: Graph | None = None  # changes each score after `scoring`, and before the masks
    sides: tuple[ReadSide, ...] = ()  # of its reads
    learnt: tuple[int, ...] = ()  # the reads that a tangent or a gradient covers

    def unpack(self, operands: Sequence[T]) -> AttentionOperands[T]:
        q, k, v, limit, *rest = operands
        start = rest.pop(0) if self.windowed else None
        sinks = rest.pop(0) if self.has_sinks else None
        bias = rest.pop(0) if self.biased else None
        segments = Segments(rest.pop(0), rest.pop(0)) if self.segmented else None
        reads, further = rest[: len(self.sides)], rest[len(self.sides) :]
        return AttentionOperands(q, k, v, limit, start, sinks, bias, segments, reads, further)

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(self, *map_all(operands, mapped, size))

    def labels(self, q: TensorType, k: TensorType, *_: TensorType) -> Labels:
        rows, shared = range(len(q.shape) - 1), range(len(k.shape) - 2)
        shapes = _Shapes(like_q=[*rows, None], like_k=[*shared, None, None], per_query=rows, per_key=[*shared, None])
        operands = AttentionOperands(
            q=shapes.like_q,
            k=shapes.like_k,
            v=shapes.like_k,
            limit=shapes.per_query,
            start=shapes.per_query if self.windowed else None,
            sinks=shapes.per_query if self.has_sinks else None,
            bias=shapes.like_q if self.biased else None,
            segments=Segments(shapes.per_query, shapes.per_key) if self.segmented else None,
            reads=list(map(shapes.of_read, self.sides)),
            further=self._further_labels(shapes),
        )
        return Labels(operands.in_order(), self._result_labels(shapes))

    def _further_labels(self, shapes: _Shapes) -> Sequence[_AxisLabels]:
        return ()

    def _result_labels(self, shapes: _Shapes) -> Sequence[_AxisLabels]:
        return [shapes.like_q]

    def _learnt_labels(self, shapes: _Shapes) -> Sequence[_AxisLabels]:
        return [shapes.of_read(self.sides[read]) for read in self.learnt]

    def _output_type(self, operands: Sequence[TensorType]) -> TensorType:
        q, k, v, limit, start, sinks, bias, segments, reads, _ = self.unpack(operands)
        rows, keys = q.shape[:-1], k.shape[:-1]
        heads_fit = 2 <= len(k.shape) <= len(q.shape) and k.shape[:-2] == q.shape[: len(k.shape) - 2]
        keys_fit = k.shape[-1] == q.shape[-1] and v.shape[:-1] == keys
        dtypes_fit = q.dtype in (FLOAT32, FLOAT64) and all(
            x.dtype == q.dtype or widens(x.dtype, q.dtype) for x in (k, v)
        )
        bounds_fit = all((x.dtype, x.shape) == (INT64, rows) for x in (limit, start) if x is not None)
        sinks_fit = sinks is None or (sinks.dtype, sinks.shape) == (q.dtype, rows)
        bias_fits = bias is None or bias.shape == (*rows, keys[-1])
        segments_fit = segments is None or [(s.dtype, s.shape) for s in segments] == [(INT64, rows), (INT64, keys)]
        outer = {"query": rows, "key": keys, "table": keys[:-1]}
        inputs = () if self.score is None else self.score.inputs[1:]
        expected = [(own.dtype, outer[side] + own.shape) for side, own in zip(self.sides, inputs)]
        reads_fit = [(read.dtype, read.shape) for read in reads] == expected
        fits = heads_fit, keys_fit, dtypes_fit, bounds_fit, sinks_fit, bias_fits, segments_fit, reads_fit
        require(all(fits), self, *operands)
        return TensorType(q.dtype, (*rows, v.shape[-1]))


def attend(
    operands: AttentionOperands[Value],
    scoring: ScoreFunction,
    rounds_weights: bool = False,
    score: Graph | None = None,
    sides: Sequence[ReadSide] = (),
) -> Value:
    primitive = Attention(
        scoring,
        windowed=operands.start is not None,
        has_sinks=operands.sinks is not None,
        biased=operands.bias is not None,
        segmented=operands.segments is not None,
        rounds_weights=rounds_weights,
        score=score,
        sides=tuple(sides),
    )
    return emit_one(primitive, *operands.in_order())


class _Products:
    """The products that the decompositions are made of."""

    def __init__(self, primitive: AttentionFamily, operands: Sequence[Value]) -> None:
        self.inputs = inputs = primitive.unpack(operands)
        self.scoring, self._score_graph, self._sides = primitive.scoring, primitive.score, primitive.sides
        self.key_axis = inputs.q.rank - 1
        shared, rows = range(inputs.k.rank - 2), range(inputs.q.rank - 1)
        self._query, self._key, self._score = (*rows, "dim"), (*shared, "key", "dim"), (*rows, "key")
        self._longest = reduce("max", inputs.limit, rows[len(shared) :])
        self._earliest = None if inputs.start is None else reduce("min", inputs.start, rows[len(shared) :])
        self.q, self.k, self.v = inputs.q, self.filled(inputs.k), self.filled(inputs.v)

    def filled(self, x: Value) -> Value:
        """Keys or values with zeros where no query looks, since an unfilled cache may hold anything."""
        shared, keys = range(x.rank - 2), iota(x.shape, x.rank - 2)
        in_reach = ew.less(keys, broadcast(self._longest, x.shape, shared))
        if self._earliest is not None:
            in_reach = ew.bitwise_and(in_reach, ew.less_equal(broadcast(self._earliest, x.shape, shared), keys))
        return ew.select(in_reach, x, 0)

    def pairs(self, per_query: Value, per_key: Value) -> Value:
        return contract(per_query, self._query, per_key, self._key, self._score)

    def over_keys(self, per_pair: Value, per_key: Value) -> Value:
        return contract(per_pair, self._score, per_key, self._key, self._query)

    def over_queries(self, per_pair: Value, per_query: Value) -> Value:
        return contract(per_pair, self._score, per_query, self._query, self._key)

    def spread(self, per_query: Value, like: Value) -> Value:
        return expand(per_query, like.type, [self.key_axis])

    def _unmasked_scores(self) -> Value:
        return self.scoring.shaped(ew.multiply(self.pairs(self.q, self.k), self.scoring.scale))

    def times_slope(self, per_pair: Value) -> Value:
        """Takes a tangent from the products to the scores, or a cotangent the other way."""
        scaled = ew.multiply(per_pair, self.scoring.scale)
        return scaled if self.scoring.only_scales else ew.scale(scaled, self.scoring.slope(self._unmasked_scores()))

    @cached_property
    def rescoring(self) -> Rescoring | None:
        if self._score_graph is None:
            return None
        scores = self._unmasked_scores()
        reads = [
            read if side == "table" else self._for_pairs(read, side, scores)
            for read, side in zip(self.inputs.reads, self._sides)
        ]
        return Rescoring(self._score_graph, scores, reads)

    def _for_pairs(self, x: Value, side: ReadSide, like: Value) -> Value:
        if side == "query":
            return self.spread(x, like)
        return broadcast(x, like.shape, (*range(self.k.rank - 2), self.key_axis))

    def read_by_pairs(self, read: int, x: Value) -> Value:
        """The element of `x` that each pair would get, if it were that read."""
        assert self.rescoring is not None
        if self._sides[read] == "table":
            return emit_one(Gather(x.rank - 1), x, self.rescoring.indices(read))
        return self._for_pairs(x, self._sides[read], self.rescoring.result)

    def added_into_read(self, read: int, per_pair: Value) -> Value:
        """The transpose of `read_by_pairs`."""
        assert self.rescoring is not None
        given, side = self.inputs.reads[read], self._sides[read]
        if side == "table":
            zeros = full(0, given.type, per_pair.dtype)
            return emit_one(Scatter(given.rank - 1, add=True), zeros, self.rescoring.indices(read), per_pair)
        return reduce_sum(per_pair, [self.key_axis] if side == "query" else range(self.k.rank - 2, self.key_axis))

    def scores(self) -> Value:
        inputs, scores = self.inputs, self._unmasked_scores() if self.rescoring is None else self.rescoring.result
        keys = iota(scores.shape, self.key_axis)
        visible = ew.less(keys, self.spread(inputs.limit, scores))
        if inputs.start is not None:
            visible = ew.bitwise_and(visible, ew.less_equal(self.spread(inputs.start, scores), keys))
        if inputs.segments is not None:
            of_keys = self._for_pairs(inputs.segments.of_keys, "key", scores)
            visible = ew.bitwise_and(visible, ew.equal(self.spread(inputs.segments.of_queries, scores), of_keys))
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

    def _result_labels(self, shapes: _Shapes) -> Sequence[_AxisLabels]:
        return [shapes.like_q, shapes.per_query]

    def infer(self, *operands: TensorType) -> list[TensorType]:
        output = self._output_type(operands)
        return [output, replace(output, shape=output.shape[:-1])]

    def decompose(self, *operands: Value) -> Sequence[Value]:
        products = _Products(self, operands)
        scores, sinks = products.scores(), products.inputs.sinks
        highest = reduce("max", scores, [products.key_axis])
        peak = finite_or_zero(ew.stop_gradient(highest if sinks is None else ew.maximum(highest, sinks)))
        weights = ew.exp(ew.subtract(scores, products.spread(peak, scores)))
        mass = reduce_sum(weights, [products.key_axis])
        if sinks is not None:
            mass = ew.add(mass, ew.exp(ew.subtract(sinks, peak)))
        mass = ew.select(ew.equal(mass, 0), 1, mass)
        output = products.over_keys(ew.divide(weights, products.spread(mass, weights)), products.v)
        return output, ew.add(peak, ew.log(mass))


class Attention(AttentionFamily):
    name = "attention"

    def infer(self, *operands: TensorType) -> TensorType:
        return self._output_type(operands)

    def decompose(self, *operands: Value) -> Sequence[Value]:
        return emit(AttentionWithLogSumExp(**vars(self)), *operands)[:1]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        output, logsumexp = emit(AttentionWithLogSumExp(**vars(self)), *operands)
        parts = []
        given, changes = self.unpack(operands), self.unpack(tangents)
        of_reads = {read: change for read, change in enumerate(changes.reads) if change is not None}
        if of_reads or any(change is not None for change in (changes.q, changes.k, changes.v)):
            further = TangentOperands(
                output,
                logsumexp,
                dq=or_zeros(changes.q, given.q.type),
                dk=or_zeros(changes.k, given.k.type),
                dv=or_zeros(changes.v, given.v.type),
            )
            tangent = replace(AttentionTangent(**vars(self)), learnt=tuple(of_reads))
            parts.append(emit_one(tangent, *operands, *further, *of_reads.values()))
        if (of_bias := changes.bias) is not None:
            products = _Products(self, operands)
            parts.append(
                _from_scores(products, products.probabilities(logsumexp), output, ew.cast(of_bias, output.dtype))
            )
        if changes.sinks is not None and given.sinks is not None:
            # What a sink gains in probability, all the keys lose alike.
            gain = ew.scale(changes.sinks, ew.exp(ew.subtract(given.sinks, logsumexp)))
            parts.append(ew.negative(ew.scale(expand(gain, output.type, [output.rank - 1]), output)))
        return [output], [ew.total(parts)]


def _from_scores(products: _Products, probabilities: Value, output: Value, of_scores: Value) -> Value:
    """The output's tangent that follows from a tangent of the scores."""
    weighted = ew.scale(of_scores, probabilities)
    drift = products.spread(reduce_sum(weighted, [products.key_axis]), output)
    return ew.subtract(products.over_keys(weighted, products.v), ew.scale(drift, output))


class AttentionTangent(AttentionFamily):
    """Also takes `TangentOperands`, and a tangent for each learnt read. It is linear in those, and in dq, dk and dv."""

    name = "attention_tangent"

    def _further_labels(self, shapes: _Shapes) -> Sequence[_AxisLabels]:
        fixed = TangentOperands(
            output=shapes.like_q, logsumexp=shapes.per_query, dq=shapes.like_q, dk=shapes.like_k, dv=shapes.like_k
        )
        return [*fixed, *self._learnt_labels(shapes)]

    def infer(self, *operands: TensorType) -> TensorType:
        return self._output_type(operands)

    def decompose(self, *operands: Value) -> Sequence[Value]:
        products = _Products(self, operands)
        output, logsumexp, dq, dk, dv, *of_reads = products.inputs.further
        probabilities = products.probabilities(logsumexp)
        of_products = ew.add(products.pairs(dq, products.k), products.pairs(products.q, products.filled(dk)))
        of_scores = products.times_slope(of_products)
        if products.rescoring is not None:
            changes = {read: products.read_by_pairs(read, change) for read, change in zip(self.learnt, of_reads)}
            of_scores = or_zeros(products.rescoring.push(dict([(None, of_scores), *changes.items()])), of_scores.type)
        of_values = products.over_keys(probabilities, products.filled(dv))
        return [ew.add(_from_scores(products, probabilities, output, of_scores), of_values)]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        count = 3 + len(self.learnt)
        residuals, tangents = operands[:-count], operands[-count:]
        gradients = emit(AttentionGradient(**vars(self)), *map(known, residuals), present(cotangents[0]))
        narrowed = [ew.cast(gradient, tangent.dtype) for gradient, tangent in zip(gradients, tangents)]
        return [*[None] * len(residuals), *narrowed]


class AttentionGradient(AttentionFamily):
    """Also takes `GradientOperands`. Gives the cotangents of q, k, v and the learnt reads."""

    name = "attention_gradient"

    def _further_labels(self, shapes: _Shapes) -> Sequence[_AxisLabels]:
        return GradientOperands(output=shapes.like_q, logsumexp=shapes.per_query, cotangent=shapes.like_q)

    def _result_labels(self, shapes: _Shapes) -> Sequence[_AxisLabels]:
        return [shapes.like_q, shapes.like_k, shapes.like_k, *self._learnt_labels(shapes)]

    def infer(self, *operands: TensorType) -> list[TensorType]:
        dtype, given = self._output_type(operands).dtype, self.unpack(operands)
        learnt = [given.reads[read] for read in self.learnt]
        return [replace(operand, dtype=dtype) for operand in (given.q, given.k, given.v, *learnt)]

    def decompose(self, *operands: Value) -> Sequence[Value]:
        products = _Products(self, operands)
        output, logsumexp, cotangent = GradientOperands(*products.inputs.further)
        probabilities = products.probabilities(logsumexp)
        drift = products.spread(reduce_sum(ew.multiply(cotangent, output), [products.key_axis]), probabilities)
        of_scores = ew.scale(ew.subtract(products.pairs(cotangent, products.v), drift), probabilities)
        of_reads = []
        if (rescoring := products.rescoring) is not None:
            of_reads = [products.added_into_read(read, rescoring.pull(of_scores, read)) for read in self.learnt]
            of_scores = rescoring.pull(of_scores)
        of_products = products.times_slope(of_scores)
        return (
            products.over_keys(of_products, products.k),
            products.over_queries(of_products, products.q),
            products.over_queries(probabilities, cotangent),
            *of_reads,
        )
