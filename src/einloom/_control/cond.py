"""The branching primitive. Each of its rules is a new branch on the same predicate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from itertools import compress
from typing import TypeVar

from einloom._control.diverging_rows import any_row, calls_python, row_by_row, select_rows, with_stand_ins
from einloom._ir.builder import Builder, emit, replay
from einloom._ir.extents import Extent
from einloom._ir.graph import Graph
from einloom._ir.primitive import Interpreted, Linear, Operands, Primitive, Tangents
from einloom._ir.types import TensorType, with_encoding
from einloom._ir.value import Value, constant, types_of
from einloom._ops import elementwise as ew
from einloom._ops.mpi import MpiCall
from einloom._ops.reducing import Reduce
from einloom._ops.rules import LinearMap, known, present, require
from einloom._ops.shapes import Concat, ExtentValue, Iota, full, map_all, or_zeros
from einloom._passes.backward import Separable, Transposer, opened
from einloom._passes.batch import MapsSomeResults, map_some, stacked, vectorize
from einloom._passes.effects import with_a_result
from einloom._passes.forward import push_forward
from einloom._records import record
from einloom._storage.dtypes import BOOL

T = TypeVar("T")
# Cheaper to compute again than to keep.
_Light = ew.Pointwise | LinearMap | Reduce | Concat | Iota | ExtentValue


@record
class Cond(Separable, MapsSomeResults, Interpreted):
    """Operands: a boolean scalar, then the inputs of both branches."""

    name = "cond"
    takes_wide_cotangents = True
    body_fields = "if_true", "if_false"
    if_true: Graph
    if_false: Graph
    vote: MpiCall | None = field(default=None, repr=False)  # by which the ranks of a job take the same branch

    @property
    def branches(self) -> tuple[Graph, Graph]:
        return self.if_true, self.if_false

    def infer(self, predicate: TensorType, *operands: TensorType) -> list[TensorType]:
        results = [with_encoding(output.type, None) for output in self.if_true.outputs]
        seen = [(type_.dtype, type_.shape) for type_ in (*operands, *results)]
        fits = all([(x.dtype, x.shape) for x in (*own.inputs, *own.outputs)] == seen for own in self.branches)
        require(fits and (predicate.dtype, predicate.shape) == (BOOL, ()), self, predicate, *operands)
        return results

    def interpret(self, *operands: Value) -> Sequence[Value]:
        taken = self.if_true if operands[0].stored().peek() else self.if_false
        return list(map(without_blocks, replay(taken, operands[1:])))

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        def both(branch: Graph) -> Tangents:
            outputs, slopes = push_forward(branch, operands[1:], tangents[1:])
            return [*outputs, *slopes]

        results, count = branch_on(operands[0], self.branches, both), len(self.if_true.outputs)
        return list(map(present, results[:count])), results[count:]

    def separate(self, operands: Sequence[Value], active: Sequence[bool]) -> tuple[Sequence[Value], Sequence[bool]]:
        """The first branch also gives its costly values, from which the linear one recomputes the rest."""
        if active[0]:
            return emit(self, *operands), [True] * len(self.if_true.outputs)
        predicate, *arguments = operands
        halves = [_Halves(branch, active[1:]) for branch in self.branches]
        linear = [any(half.is_linear(i) for half in halves) for i in range(len(self.if_true.outputs))]
        saved = [half.saved(linear) for half in halves]

        def first(side: int) -> Tangents:
            values = halves[side].primal(arguments, linear, saved[side])
            fixed, own = values[: linear.count(False)], values[linear.count(False) :]
            return [*fixed, *[None] * len(saved[0]), *own] if side else [*fixed, *own, *[None] * len(saved[1])]

        fixed = iter(map(present, branch_on(predicate, (0, 1), first)))
        results = [None if flag else next(fixed) for flag in linear]
        kept = [{value: next(fixed) for value in values} for values in saved]
        moving = iter(branch_on(predicate, (0, 1), lambda side: halves[side].linear(arguments, linear, kept[side])))
        return [result or present(next(moving)) for result in results], linear

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        def pulled(branch: Graph) -> Tangents:
            return [term and ew.widen(term) for term in Transposer(branch, operands[1:]).pull_back_wide(cotangents)]

        terms = iter(branch_on(known(operands[0]), self.branches, pulled))
        return [next(terms) if isinstance(operand, Linear) else None for operand in operands]

    def batch_some(
        self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent
    ) -> tuple[Sequence[Value], list[bool]]:
        predicate, *arguments = operands
        if not mapped[0]:
            return self._same_branch_for_all(predicate, arguments, mapped[1:], size)
        everything = [True] * len(self.if_true.outputs)
        if any(map(calls_python, self.branches)):
            return row_by_row(self, operands, mapped, size), everything
        if_true = _for_some_rows(self.if_true, predicate, arguments, mapped[1:])
        if_false = _for_some_rows(self.if_false, ew.invert(predicate), arguments, mapped[1:])
        return [select_rows(predicate, a, b) for a, b in zip(if_true, if_false)], everything

    def _same_branch_for_all(
        self, predicate: Value, arguments: Sequence[Value], mapped: Sequence[bool], size: Extent
    ) -> tuple[Sequence[Value], list[bool]]:
        builders, traced = (Builder(), Builder()), []
        for builder, branch in zip(builders, self.branches):
            with builder:
                traced.append(vectorize(branch, arguments, mapped, size))
        in_either = [a or b for a, b in zip(traced[0][1], traced[1][1])]
        outputs = []
        for builder, (values, flags) in zip(builders, traced):
            with builder:
                outputs.append(map_some(values, flags, in_either, size))
        return list(map(present, emit_cond(predicate, builders, outputs))), in_either


def without_blocks(value: Value) -> Value:
    """A concrete value as plain floats, which the result of a branch or a loop always is."""
    return constant(value.stored().read(), value.names) if value.type._encoding else value


def branch_on(
    predicate: Value, sides: tuple[T, T], body: Callable[[T], Tangents], vote: MpiCall | None = None
) -> list[Value | None]:
    """Emit `body(sides[0]) if predicate else body(sides[1])`. It may use any value from outside."""
    builders, outputs = (Builder(), Builder()), []
    for builder, side in zip(builders, sides):
        with builder:
            outputs.append(body(side))
    return emit_cond(predicate, builders, outputs, vote)


def emit_cond(
    predicate: Value, builders: Sequence[Builder], outputs: Sequence[Tangents], vote: MpiCall | None = None
) -> list[Value | None]:
    """Emit what two builders recorded as one `Cond`. An output of None is zeros, or stays None if both have it so."""
    models = [a or b for a, b in zip(*outputs)]
    graphs = []
    for builder, own in zip(builders, outputs):
        with builder:
            graphs.append(builder.finish(or_zeros(x, like.type) for x, like in zip(own, models) if like).pruned())
    if not any(models) and not any(graph.has_effects for graph in graphs):
        return models
    captured = [outer for builder, graph in zip(builders, graphs) for outer in builder.captures_in(graph)]
    operands = list(dict.fromkeys(captured))
    if_true, if_false = [
        with_a_result(Graph(map(builder.own, operands), graph.operations, graph.outputs))
        for builder, graph in zip(builders, graphs)
    ]
    results = iter(emit(Cond(if_true, if_false, vote), predicate, *operands))
    return [like and next(results) for like in models]


class _Halves:
    """A branch, as the part that does not depend on the tangents and the part that does."""

    def __init__(self, branch: Graph, active: Sequence[bool]) -> None:
        self._graph, self._fixed = opened(branch, active), [not flag for flag in active]
        self._active = self._graph.dependents(compress(self._graph.inputs, active))

    def is_linear(self, output: int) -> bool:
        return self._graph.outputs[output] in self._active

    def _second(self, linear: Sequence[bool]) -> Graph:
        operations = [
            operation
            for operation in self._graph.operations
            if isinstance(operation.primitive, _Light) or not self._active.isdisjoint(operation.operands)
        ]
        return Graph(self._graph.inputs, operations, compress(self._graph.outputs, linear)).pruned()

    def saved(self, linear: Sequence[bool]) -> list[Value]:
        """What the second part uses, but does not compute."""
        second = self._second(linear)
        made = {*second.inputs, *[result for operation in second.operations for result in operation.results]}
        return [value for value in second.uses() if value.scope is not None and value not in made]

    def primal(self, arguments: Sequence[Value], linear: Sequence[bool], saved: Sequence[Value]) -> list[Value]:
        outputs = [output for output, flag in zip(self._graph.outputs, linear) if not flag]
        first = Graph(compress(self._graph.inputs, self._fixed), self._graph.operations, [*outputs, *saved])
        return replay(first.pruned(), list(compress(arguments, self._fixed)))

    def linear(self, arguments: Sequence[Value], linear: Sequence[bool], saved: dict[Value, Value]) -> list[Value]:
        second = self._second(linear)
        return replay(Graph([*second.inputs, *saved], second.operations, second.outputs), [*arguments, *saved.values()])


def is_harmless(primitive: Primitive) -> bool:
    """On any values: it cannot fail, and its derivative turns a cotangent of zero into zero."""
    return isinstance(primitive, _Light | Cond) and not isinstance(primitive, ew.CheckIndex)


def _for_some_rows(
    branch: Graph, taking_part: Value, arguments: Sequence[Value], mapped: Sequence[bool]
) -> list[Value]:
    """The branch's results, of which only the rows that take part mean anything."""
    (size,) = taking_part.shape
    if all(map(is_harmless, branch.primitives())):
        return map_all(*vectorize(branch, arguments, mapped, size), size)

    def results(has_rows: bool) -> Tangents:
        if not has_rows or size == 0:
            return [full(0, stacked(type_, size)) for type_ in types_of(branch.outputs)]
        return map_all(*vectorize(branch, with_stand_ins(taking_part, arguments, mapped), mapped, size), size)

    return list(map(present, branch_on(any_row(taking_part), (True, False), results)))
