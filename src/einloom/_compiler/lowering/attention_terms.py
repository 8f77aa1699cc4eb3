"""From a score graph to the terms that attention's kernels evaluate."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._compiler.lowering.attention_kernels import COTANGENT_TERM, SCORE_TERM, ScoreBody, ScoreRead
from einloom._compiler.lowering.steps import StepArguments
from einloom._compiler.lowering.terms import (
    Applied,
    Body,
    CheckedIndex,
    Constant,
    Converted,
    Load,
    ProductResult,
    Ref,
    Term,
)
from einloom._ir.builder import Builder, closed
from einloom._ir.graph import Graph, Operation
from einloom._ir.primitive import Composite, Primitive
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops.attention import AttentionFamily, AttentionGradient
from einloom._ops.indexing import Gather
from einloom._ops.score_graph import Rescoring


def score_body(primitive: AttentionFamily, sources: Sequence[Ref], arguments: StepArguments) -> ScoreBody:
    """`sources` are the reads' operands. Where their gradients go is left for the caller to fill in."""
    graph = _with_cotangents(primitive)
    writer = _TermWriter(graph, arguments)
    reads = [ScoreRead(side, source, writer.supplied(source)) for side, source in zip(primitive.sides, sources)]
    number_of = {value: number for number, value in enumerate(graph.inputs[2:])}
    for value, read in zip(number_of, reads):
        writer.define(value, read.element)
    for operation in graph.operations:
        if isinstance(operation.primitive, Gather):
            table, index = operation.operands
            number, entries = number_of[table], arguments.size(table.shape[0])
            reads[number] = reads[number]._replace(place=writer.term(index), entries=entries)
            writer.define(operation.results[0], writer.term(table))
        else:
            writer.write(operation)
    result, *cotangents = map(writer.term, graph.outputs)
    for number, cotangent in zip(primitive.learnt, cotangents[1:]):
        reads[number] = reads[number]._replace(cotangent=cotangent)
    return ScoreBody(Body(tuple(writer.terms), ()), tuple(reads), result, cotangents[0] if cotangents else None)


def _with_cotangents(primitive: AttentionFamily) -> Graph:
    """From the score, the cotangent and the reads to the result, and going backwards to the others' cotangents."""
    graph = primitive.score
    assert graph is not None
    pulled = [None, *primitive.learnt] if isinstance(primitive, AttentionGradient) else []
    with Builder(_opened) as builder:
        score, cotangent, *reads = builder.add_inputs(types_of([graph.inputs[0], *graph.inputs]))
        rescoring = Rescoring(graph, score, reads)
        return closed(builder, [rescoring.result, *(rescoring.pull(cotangent, read) for read in pulled)]).pruned()


def _opened(primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value] | None:
    """An elementwise composite has stayed whole until now, for the sake of its own slopes."""
    return primitive.decompose(*operands) if isinstance(primitive, Composite) else None


class _TermWriter:
    def __init__(self, graph: Graph, arguments: StepArguments) -> None:
        self._arguments = arguments
        score, cotangent = graph.inputs[:2]
        self.terms: list[Term] = [ProductResult(score.dtype, SCORE_TERM), ProductResult(score.dtype, COTANGENT_TERM)]
        self._of_values = {score: SCORE_TERM, cotangent: COTANGENT_TERM}
        self._numbers: dict[Term, int] = {}

    def _add(self, term: Term) -> int:
        """Equal terms are one, which joins the copies that derivatives make."""
        if term not in self._numbers:
            self._numbers[term] = len(self.terms)
            self.terms.append(term)
        return self._numbers[term]

    def supplied(self, source: Ref) -> int:
        """Never joined with another, since two lookups may share a table."""
        self.terms.append(Load(source.dtype, source))
        return len(self.terms) - 1

    def define(self, value: Value, term: int) -> None:
        """The term may be narrower than the value, as memory may be."""
        fits = self.terms[term].dtype == value.dtype
        self._of_values[value] = term if fits else self._add(Converted(value.dtype, term))

    def term(self, value: Value) -> int:
        if value.scope is None:
            return self._add(Constant(value.dtype, value.stored().read().tobytes()))
        return self._of_values[value]

    def write(self, operation: Operation) -> None:
        primitive, (result,) = operation.primitive, operation.results
        operands = tuple(map(self.term, operation.operands))
        if primitive is ew.stop_gradient or isinstance(primitive, ew.Cast):
            term = operands[0]
        elif isinstance(primitive, ew.CheckIndex):
            low, high, wrap = self._arguments.sizes((primitive.low, primitive.high, primitive.wrap))
            term = self._add(CheckedIndex(result.dtype, operands[0], low, high, wrap, self._arguments.add(primitive)))
        else:
            assert isinstance(primitive, ew.Pointwise), primitive
            term = self._add(Applied(result.dtype, operands, False, primitive.name))
        self.define(result, term)
