"""`linearize` and `pullback`: the two halves of reverse mode, from program to program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from einloom._ir.builder import Builder, closed, foreign_value, origin, result_types
from einloom._ir.primitive import Linear, Primitive
from einloom._ir.value import Value, types_of
from einloom._ops.shapes import Broadcast, Permute, Reshape, or_zeros, rename
from einloom._passes.backward import Transposer
from einloom._storage.dtypes import FLOATS, Array
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.operands import dtype_error
from einloom._transforms.derivatives import linearized, refuse
from einloom._transforms.programs import Program, require_program
from einloom._transforms.tracing import conform, positions, require_callable

RewriteRule: TypeAlias = Callable[["EmittedOperation"], Any]


class EmittedOperation:
    """An operation that a transform is about to emit, as a `rewrite=` rule sees it."""

    def __init__(self, builder: Builder, primitive: Primitive, operands: Sequence[Value]) -> None:
        self._builder, self._values = builder, operands
        self.name = primitive.name
        self.operands = tuple(map(Tensor, operands))
        self.generated = not builder.is_replay(primitive, operands)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(str(value.type) for value in self._values)})"

    def constant(self, i: int) -> Array | None:
        """The values of operand `i` if they are known now, as a read-only array of its shape, and else None.

        A single number that is broadcast comes as that number alone.
        """
        moves, value = [], self._values[i]
        while (operation := self._builder.producers.get(value)) is not None:
            if not isinstance(operation.primitive, Broadcast | Reshape | Permute):
                return None
            moves.append(operation)
            value = operation.operands[0]
        if value.scope is not None:
            return None
        array = Tensor(value).numpy()
        if array.size == 1:
            return array.reshape(())
        for move in reversed(moves):
            if not all(isinstance(extent, int) for extent in move.results[0].shape):
                return None
            array = move.primitive.reference(array)
        return array

    def is_zero(self, i: int) -> bool:
        """Whether operand `i` is known to be all zeros."""
        values = self.constant(i)
        return values is not None and not values.any()


def _builder(rule: RewriteRule | None) -> Builder:
    builder = Builder()

    def rewrite(primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value] | None:
        assert rule is not None
        operation = EmittedOperation(builder, primitive, operands)
        builder.rewrite = None  # what the rule emits is final
        try:
            with origin(None):
                replacement = rule(operation)
                if replacement is None:
                    return None
                types = result_types(primitive, types_of(operands))
                given = replacement if isinstance(replacement, tuple | list) else [replacement]
                if len(given) != len(types):
                    raise dtype_error(f"the rewrite of {operation} must give {len(types)} tensors, not {len(given)}")
                return [builder.own(conform(f"the rewrite of {operation}", x, t)) for x, t in zip(given, types)]
        finally:
            builder.rewrite = rewrite

    if rule is not None:
        require_callable("rewrite=", rule)
        builder.rewrite = rewrite
    return builder


@dataclass(frozen=True)
class Linearization:
    """`program` maps `(*primals, *tangents)` to `(*outputs, *output tangents)`, with a tangent for each of `wrt`."""

    program: Program
    wrt: tuple[int, ...]


def linearize(
    program: Program, wrt: int | Iterable[int] | None = None, rewrite: RewriteRule | None = None
) -> Linearization:
    """The derivative of a program with respect to the inputs `wrt`, by default all that are floats."""
    require_program("linearize", program)
    inputs = program.inputs
    floats = [i for i, type_ in enumerate(inputs) if type_.dtype in FLOATS]
    chosen = positions("wrt", floats if wrt is None else wrt, len(inputs))
    for i in chosen:
        if i not in floats:
            raise refuse(f"linearize cannot differentiate with respect to input {i}, {inputs[i]}; leave it out of wrt")
    builder = _builder(rewrite)
    graph = linearized(program._graph, chosen, builder)
    if builder.captures:
        raise foreign_value(next(iter(builder.captures)))
    return Linearization(Program(graph), chosen)


def pullback(linear: Linearization, keep_primal_outputs: bool = False, rewrite: RewriteRule | None = None) -> Program:
    """`(*primals, *seeds) -> ([*outputs], *cotangents)`: a seed per output, a cotangent per `linear.wrt`."""
    if not isinstance(linear, Linearization):
        raise dtype_error(f"pullback needs the result of el.linearize, but got a {type(linear).__name__}")
    graph = linear.program._graph
    count, outputs = len(graph.inputs) - len(linear.wrt), types_of(graph.outputs[: len(graph.outputs) // 2])
    tangents = types_of(graph.inputs[count:])
    with _builder(rewrite) as builder:
        primals, seeds = builder.add_inputs(types_of(graph.inputs[:count])), builder.add_inputs(outputs)
        transposer = Transposer(graph, [*primals, *map(Linear, tangents)])
        kept = transposer.primal_outputs(len(outputs)) if keep_primal_outputs else []
        results = [*kept, *map(or_zeros, transposer.pull_back(seeds), tangents)]
        named = [rename(value, type_.names) for value, type_ in zip(results, [*outputs[: len(kept)], *tangents])]
        return Program(closed(builder, named).pruned())
