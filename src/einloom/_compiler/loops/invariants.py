"""What a scan's body computes anew from the same values each time is computed once, before the loop."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._compiler.loops.parts import VIEWS, OpenScan, rewrite_scans
from einloom._ir.builder import replay
from einloom._ir.extents import largest_size
from einloom._ir.graph import Graph, Operation
from einloom._ir.value import Value
from einloom._ops.elementwise import Cast, Pointwise
from einloom._ops.indexing import Gather
from einloom._ops.shapes import ExtentValue, Iota
from einloom._storage import dtypes

_ALWAYS_WORTH_STORING = 1 << 18  # elements


def hoist_invariants(graph: Graph) -> Graph:
    return rewrite_scans(graph, _hoist)


def _hoist(scan: OpenScan) -> Sequence[Value]:
    stored: dict[Value, int] = {}  # the elements behind each view

    def admits(operation: Operation) -> bool:
        """Inside the loop, an elementwise or gathered result that outgrows its operands may never be stored at all."""
        given = sum(stored.get(operand, largest_size(operand.shape)) for operand in operation.operands)
        if _is_free(operation):
            stored.update(dict.fromkeys(operation.results, given))
            return True
        made = largest_size(operation.results[0].shape)
        return not isinstance(operation.primitive, Pointwise | Gather) or made <= max(given, _ALWAYS_WORTH_STORING)

    invariant = scan.computed_from(scan.wholes, admits)
    made = [op.results[0] for op in scan.operations if op.results[0] in invariant and not _is_free(op)]
    scan.wholes |= zip(made, replay(scan.graph_of(scan.wholes, made), list(scan.wholes.values())))
    scan.remove_producers(made)
    return scan.emit()


def _is_free(operation: Operation) -> bool:
    """Lowering makes no step of it, so it stays in the loop."""
    if isinstance(operation.primitive, Cast):
        return dtypes.widens(operation.operands[0].dtype, operation.primitive.dtype)
    return isinstance(operation.primitive, VIEWS | Iota | ExtentValue)
