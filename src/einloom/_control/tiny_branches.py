"""A branch between a few operations on a few numbers is quicker as a select, which fuses with its neighbours."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._control.cond import Cond, is_harmless
from einloom._ir.builder import Builder, emit, origin, replay
from einloom._ir.extents import largest_size
from einloom._ir.graph import Graph, with_bodies
from einloom._ir.value import Value, types_of
from einloom._ops.elementwise import select
from einloom._ops.shapes import broadcast

_MOST_OPERATIONS = 32
_MOST_ELEMENTS = 16


def without_tiny_branches(graph: Graph) -> Graph:
    if not any(isinstance(primitive, Cond) for primitive in graph.primitives()):
        return graph
    with Builder() as builder:
        values = dict(zip(graph.inputs, builder.add_inputs(types_of(graph.inputs))))
        for operation in graph.operations:
            primitive = with_bodies(operation.primitive, without_tiny_branches)
            operands = [values.get(operand, operand) for operand in operation.operands]
            with origin(operation):
                if isinstance(primitive, Cond) and primitive.vote is None and all(map(_is_tiny, primitive.branches)):
                    results = _selected(primitive, operands)
                else:
                    results = emit(primitive, *operands)
            values.update(zip(operation.results, results))
        return builder.finish(values.get(output, output) for output in graph.outputs)


def _is_tiny(branch: Graph) -> bool:
    values = [*branch.outputs, *[x for op in branch.operations for x in (*op.operands, *op.results)]]
    return (
        len(branch.operations) <= _MOST_OPERATIONS
        and all(largest_size(value.shape) <= _MOST_ELEMENTS for value in values)
        and all(is_harmless(op.primitive) and not isinstance(op.primitive, Cond) for op in branch.operations)
    )


def _selected(cond: Cond, operands: Sequence[Value]) -> Sequence[Value]:
    if_true, if_false = (replay(branch, operands[1:]) for branch in cond.branches)
    return [select(broadcast(operands[0], a.shape, ()), a, b) for a, b in zip(if_true, if_false)]
