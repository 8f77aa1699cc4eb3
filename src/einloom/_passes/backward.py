"""Transposition: running the linear part of a graph backwards, which turns forward mode into reverse mode.

Forward mode gives this graph for `y = sin(x) * x` and a tangent `t`. The right column is read from the bottom up, and
`a'` is the cotangent of `a`.

    primal, replayed when needed    linear in t        its transpose
    s = sin(x)
    c = cos(x)                      a = scale(t, c)    t' += scale(a', c)
    y = multiply(s, x)              b = scale(a, x)    a' = scale(b', x)
                                    d = scale(t, s)    t' = scale(d', s)
                                    u = add(b, d)      b' = d' = u'

With `u' = 1`, the gradient is `t' = s + x * c`. A value that is read twice gets a sum of cotangents. Nothing needs `y`,
so it is not computed. Only linear primitives have a rule for transposing: a composite without one is opened first.

The cotangents of a 16-bit value are summed in float32, and rounded when a rule or the caller needs them narrow.

Effects belong to the primal part, and happen once, before any cotangent is pulled back.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress

from einloom._errors import DifferentiationError, located
from einloom._ir.builder import Builder, decomposition, emit, origin
from einloom._ir.graph import Graph, Operation
from einloom._ir.primitive import Composite, Linear, NotLinear, Operands, Primitive, Tangents
from einloom._ir.value import Value, types_of
from einloom._ops.elementwise import add, cast, widen
from einloom._passes.effects import silenced


class Separable(Primitive):
    """A primitive of which some results may depend on the tangents while others do not."""

    def separate(self, operands: Sequence[Value], active: Sequence[bool]) -> tuple[Sequence[Value], Sequence[bool]]:
        """Emit the same results from one operation without active operands and one that is wholly linear."""
        raise NotImplementedError


def _needs_opening(primitive: Primitive) -> bool:
    return isinstance(primitive, Separable) or (
        isinstance(primitive, Composite) and not primitive.overrides("transpose")
    )


def _emit_opened(graph: Graph, arguments: Sequence[Value], active: set[Value]) -> list[Value]:
    """Replay a graph with only transposable operations on the `active` values, a set that this extends."""
    values = dict(zip(graph.inputs, arguments))
    for operation in graph.operations:
        primitive, operands = operation.primitive, [values.get(operand, operand) for operand in operation.operands]
        with origin(operation):
            if active.isdisjoint(operands):
                results = emit(primitive, *operands)
            elif isinstance(primitive, Separable):
                results, flags = primitive.separate(operands, [operand in active for operand in operands])
                active.update(result for result, flag in zip(results, flags) if flag)
            elif isinstance(primitive, Composite) and _needs_opening(primitive):
                results = _emit_opened(decomposition(primitive, types_of(operands)), operands, active)
            else:
                results = emit(primitive, *operands)
                active.update(results)
        values.update(zip(operation.results, results))
    return [values.get(output, output) for output in graph.outputs]


def opened(graph: Graph, linear: Sequence[bool]) -> Graph:
    """The same graph, in which a value that depends on the `linear` inputs comes from a purely linear operation.

    Those operations have no effects, since they never run forwards.
    """
    reached = graph.dependents(compress(graph.inputs, linear))
    if any(_needs_opening(op.primitive) and not reached.isdisjoint(op.operands) for op in graph.operations):
        with Builder() as builder:
            inputs = builder.add_inputs(types_of(graph.inputs))
            graph = builder.finish(_emit_opened(graph, inputs, set(compress(inputs, linear))))
    if not graph.has_effects:
        return graph
    return silenced(graph, readers_of=graph.dependents(compress(graph.inputs, linear)))


class Transposer:
    """A graph that is linear in its `Linear` arguments. Other values are emitted only once something needs them.

    Its effects are emitted when it is made.
    """

    def __init__(self, graph: Graph, arguments: Operands) -> None:
        self._graph = graph = opened(graph.pruned(), [isinstance(argument, Linear) for argument in arguments])
        self._linear_inputs = [v for v, argument in zip(graph.inputs, arguments) if isinstance(argument, Linear)]
        self._active = graph.dependents(self._linear_inputs)
        self._values = {v: argument for v, argument in zip(graph.inputs, arguments) if isinstance(argument, Value)}
        self._producers = {result: (i, op) for i, op in enumerate(graph.operations) for result in op.results}
        if graph.has_effects:
            self._replay(graph.pruned(()).operations, self._values)

    def primal_outputs(self, count: int) -> list[Value]:
        """The first `count` outputs, which must not depend on the tangents."""
        outputs = self._graph.outputs[:count]
        if not self._active.isdisjoint(outputs):
            raise DifferentiationError("a result depends on the tangents; a JVP rule must compute it from the primals")
        return self._primals(outputs, self._values)

    def pull_back(self, cotangents: Tangents) -> list[Value | None]:
        """From cotangents for the last outputs, one for each linear argument. It may be called many times."""
        return _rounded(self.pull_back_wide(cotangents), self._linear_inputs)

    def pull_back_wide(self, cotangents: Tangents) -> list[Value | None]:
        """The same, but the cotangent of a 16-bit value may be float32, both coming and going."""
        values = dict(self._values)  # what this emits belongs to the current trace, which the next call may not share
        sums: dict[Value, Value] = {}

        def accumulate(targets: Iterable[Value], terms: Tangents) -> None:
            for target, term in zip(targets, terms):
                if term is not None and target in self._active:
                    sums[target] = add(widen(sums[target]), widen(term)) if target in sums else term

        with origin(None):
            accumulate(self._graph.outputs[len(self._graph.outputs) - len(cotangents) :], cotangents)
        for operation in reversed(self._graph.operations):
            incoming = [sums.pop(result, None) for result in operation.results]
            if any(cotangent is not None for cotangent in incoming):
                known = iter(self._primals([x for x in operation.operands if x not in self._active], values))
                operands = [Linear(x.type) if x in self._active else next(known) for x in operation.operands]
                with origin(operation):
                    accumulate(operation.operands, _transpose(operation, incoming, operands))
        return [sums.get(value) for value in self._linear_inputs]

    def _primals(self, wanted: Sequence[Value], values: dict[Value, Value]) -> list[Value]:
        needed: dict[int, Operation] = {}
        pending = list(wanted)
        while pending:
            value = pending.pop()
            if value not in values and value in self._producers:
                position, operation = self._producers[value]
                if position not in needed:
                    needed[position] = operation
                    pending += operation.operands
        self._replay([operation for _, operation in sorted(needed.items())], values)
        return [values.get(value, value) for value in wanted]

    def _replay(self, operations: Iterable[Operation], values: dict[Value, Value]) -> None:
        for operation in operations:
            operands = [values.get(operand, operand) for operand in operation.operands]
            with origin(operation, operands):
                values.update(zip(operation.results, emit(operation.primitive, *operands)))


def _rounded(cotangents: Tangents, values: Sequence[Value]) -> list[Value | None]:
    return [cotangent and cast(cotangent, value.dtype) for cotangent, value in zip(cotangents, values)]


def _transpose(operation: Operation, cotangents: Tangents, operands: Operands) -> Tangents:
    if not operation.primitive.takes_wide_cotangents:
        cotangents = _rounded(cotangents, operation.results)
    try:
        return operation.primitive.transpose(cotangents, operands)
    except NotLinear:
        message = (
            f"cannot transpose {operation.primitive.name} on {types_of(operation.operands)}: it is not linear in the "
            "tangents. A JVP rule may only add tangents, rearrange them and multiply them by primal values"
        )
        raise DifferentiationError(located(message, operation.location)) from None
