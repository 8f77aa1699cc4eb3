"""The primitive for a loop whose length depends on its data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from itertools import compress

from einloom._control.carries import settled
from einloom._control.cond import without_blocks
from einloom._control.diverging_rows import any_row, calls_python, row_by_row, select_rows, with_stand_ins
from einloom._errors import DifferentiationError, located
from einloom._ir.builder import Builder, current_location, emit, replay
from einloom._ir.extents import Extent
from einloom._ir.graph import Graph
from einloom._ir.primitive import Interpreted, Operands, Tangents
from einloom._ir.types import TensorType, with_encoding
from einloom._ir.value import Value, types_of
from einloom._ops.elementwise import CheckIndex
from einloom._ops.mpi import MpiCall
from einloom._ops.rules import require
from einloom._ops.shapes import map_all, or_zeros
from einloom._passes.backward import Separable, opened
from einloom._passes.batch import MapsSomeResults, map_some, vectorize
from einloom._passes.forward import push_forward
from einloom._records import record
from einloom._storage.dtypes import BOOL


@record
class While(Separable, MapsSomeResults, Interpreted):
    """Operands: the carries, then the values that every iteration sees. The body takes the same, and gives new carries.

    The first carry is a boolean scalar that says whether to go on. So the test is part of the body, and fuses with it.
    """

    name = "while_loop"
    body_fields = ("body",)
    body: Graph
    carries: int
    vote: MpiCall | None = field(default=None, repr=False)  # by which the ranks of a job stop together

    def infer(self, *operands: TensorType) -> list[TensorType]:
        results = [with_encoding(type_, None) for type_ in operands[: self.carries]]
        seen = [(type_.dtype, type_.shape) for type_ in (*operands, *results)]
        fits = seen == [(x.dtype, x.shape) for x in (*self.body.inputs, *self.body.outputs)]
        require(fits and seen[0] == (BOOL, ()), self, *operands)
        return results

    def interpret(self, *operands: Value) -> Sequence[Value]:
        state = list(map(without_blocks, operands[: self.carries]))
        while state[0].stored().peek():
            state = list(map(without_blocks, replay(self.body, [*state, *operands[self.carries :]])))
        return state

    def _settle(self, flags: Sequence[bool], propagate: Callable[[list[bool]], Sequence[bool]]) -> list[bool]:
        with Builder():  # a trial, whose operations are dropped
            return settled(flags, self.carries, propagate)

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        count = self.carries

        def dense(flags: Sequence[bool]) -> Tangents:
            return [or_zeros(t, x.type) if flag else None for t, x, flag in zip(tangents, operands, flags)]

        def moves(flags: list[bool]) -> list[bool]:
            return [slope is not None for slope in push_forward(self.body, operands, dense(flags))[1]]

        moving = self._settle([tangent is not None for tangent in tangents], moves)[:count]

        def of_carries(state: Sequence[Value]) -> Tangents:
            changes = iter(state[count:])
            return [next(changes) if flag else None for flag in moving]

        def step(state: list[Value]) -> list[Value]:
            changes = [*of_carries(state), *tangents[count:]]
            outputs, slopes = push_forward(self.body, [*state[:count], *operands[count:]], changes)
            return [*outputs, *[or_zeros(slope, x.type) for slope, x in compress(zip(slopes, outputs), moving)]]

        final = emit_while([*operands[:count], *filter(None, dense(moving))], step)
        return final[:count], of_carries(final)

    def separate(self, operands: Sequence[Value], active: Sequence[bool]) -> tuple[Sequence[Value], Sequence[bool]]:
        """So that a loop to which no cotangent comes back is no obstacle to reverse mode."""

        def reaches(flags: list[bool]) -> list[bool]:
            body = opened(self.body, flags)
            reached = body.dependents(compress(body.inputs, flags))
            return [output in reached for output in body.outputs]

        flags = self._settle(active, reaches)
        linear, fixed = flags[: self.carries], [not flag for flag in flags]
        if linear[0]:
            return emit(self, *operands), [True] * self.carries
        body = opened(self.body, flags)
        first = Graph(compress(body.inputs, fixed), body.operations, compress(body.outputs, fixed)).pruned()
        primal = iter(emit(While(first, len(first.outputs)), *compress(operands, fixed)))
        return [result if flag else next(primal) for result, flag in zip(emit(self, *operands), linear)], linear

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        message = (
            "while_loop has no reverse mode, since it cannot keep the values of an unknown number of iterations; "
            "use el.scan with a fixed length and el.cond inside it, or el.jvp, or el.stop_gradient on its result"
        )
        raise DifferentiationError(located(message, current_location()))

    def batch_some(
        self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent
    ) -> tuple[Sequence[Value], list[bool]]:
        count = self.carries

        def mapped_as(flags: Sequence[bool]) -> list[Value]:
            return map_some(operands, mapped, flags, size)

        flags = self._settle(mapped, lambda flags: vectorize(self.body, mapped_as(flags), flags, size)[1])
        if flags[0]:
            return self._until_all_rows_end(operands, mapped, size), [True] * count

        def step(state: list[Value]) -> list[Value]:
            outputs, found = vectorize(self.body, [*state, *operands[count:]], flags, size)
            return map_some(outputs, found, flags, size)

        return emit_while(mapped_as(flags)[:count], step), flags[:count]

    def _until_all_rows_end(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        if calls_python(self.body):
            return row_by_row(self, operands, mapped, size)
        start, wholes = map_all(operands[: self.carries], mapped, size), operands[self.carries :]
        if size == 0:
            return start
        flags = [True] * self.carries + list(mapped[self.carries :])
        may_go_wrong = any(isinstance(primitive, CheckIndex | While) for primitive in self.body.primitives())

        def step(state: list[Value]) -> list[Value]:
            old, going_on = state[1:], state[1]
            arguments = with_stand_ins(going_on, [*old, *wholes], flags) if may_go_wrong else [*old, *wholes]
            outputs = map_all(*vectorize(self.body, arguments, flags, size), size)
            new = [select_rows(going_on, output, carry) for output, carry in zip(outputs, old)]
            return [any_row(new[0]), *new]

        return emit_while([any_row(start[0]), *start], step)[1:]


def emit_while(
    start: Sequence[Value], step: Callable[[list[Value]], Sequence[Value]], vote: MpiCall | None = None
) -> Sequence[Value]:
    """Emit `state = step(state)` for as long as `state[0]`. The step may use any value from outside."""
    with Builder() as builder:
        state = builder.add_inputs(with_encoding(type_, None) for type_ in types_of(start))
        graph = builder.finish(step(list(state))).pruned()
    captures = builder.captures_in(graph)
    body = Graph([*state, *captures.values()], graph.operations, graph.outputs)
    return emit(While(body, len(start), vote), *start, *captures)
