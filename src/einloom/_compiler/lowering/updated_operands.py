"""Which results of a branch are an operand, unchanged or changed in a few places, and so best left in its memory."""

from __future__ import annotations

from einloom._control.cond import Cond
from einloom._control.scan import Scan
from einloom._control.while_loop import While
from einloom._ir.graph import Graph, Operation
from einloom._ir.value import Value
from einloom._ops.indexing import Scatter
from einloom._ops.shapes import Reshape
from einloom._ops.slice_update import UpdateSlices


def updated_operands(cond: Cond) -> list[int | None]:
    """For each result, the position among the branches' inputs of the one that either branch updates to get it."""
    pairs = zip(_updated_inputs(cond.if_true), _updated_inputs(cond.if_false))
    return [second if first is None else first for first, second in pairs]


def _updated_inputs(branch: Graph) -> list[int | None]:
    positions = {value: position for position, value in enumerate(branch.inputs)}
    for operation in branch.operations:
        for result, operand in _updates(operation):
            if operand in positions:
                positions[result] = positions[operand]
    found = [positions.get(output) for output in branch.outputs]
    return [i if i is not None and branch.inputs[i].shape == x.shape else None for i, x in zip(found, branch.outputs)]


def _updates(operation: Operation) -> list[tuple[Value, Value]]:
    """The results that can stay in an operand's memory, each with that operand."""
    primitive, operands, results = operation.primitive, operation.operands, operation.results
    if isinstance(primitive, Scatter | UpdateSlices | Reshape):
        return [(results[0], operands[0])]
    if isinstance(primitive, Scan | While):
        return list(zip(results[: primitive.carries], operands))
    if isinstance(primitive, Cond):
        return [(result, operands[1 + i]) for result, i in zip(results, updated_operands(primitive)) if i is not None]
    return []
