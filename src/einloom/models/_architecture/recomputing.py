"""Keeping only what passes between a model's blocks, and computing the rest again in the backward pass.

A family's code does not say where a block ends, but the names of its weights do. So the traced operations are cut
wherever they go on to the weights of another block, at the point where the fewest bytes are in use. Any cuts would give
the same gradients; these give the smallest arena.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

from einloom import Tensor
from einloom._control.recompute import as_recompute
from einloom._ir.builder import Builder, replay, tracing
from einloom._ir.extents import largest_size
from einloom._ir.graph import Graph, Operation
from einloom._ir.value import Value, types_of
from einloom._transforms.tracing import trace_values
from einloom.families._layer import block_of

_NO_BLOCK = -1


def recomputed_by_block(function: Callable[[Mapping[str, Tensor]], Tensor], params: Mapping[str, Tensor]) -> Tensor:
    """`function(params)`, with each of its blocks as an `el.checkpoint`."""
    if not tracing():
        return function(params)
    weights = [param._value for param in params.values()]
    traced = trace_values(lambda inputs: function(dict(zip(params, map(Tensor, inputs)))), types_of(weights))
    graph = traced.graph.pruned()
    blocks = {weight: block for weight, name in zip(graph.inputs, params) if (block := block_of(name)) is not None}
    preparations, work = _apart_from_weights(graph.operations, blocks)
    last_uses = {operand: time for time, operation in enumerate(work) for operand in operation.operands}
    last_uses |= dict.fromkeys(graph.outputs, len(work))

    values = dict(zip(graph.inputs, [*weights, *traced.captures]))
    for start, stop in pairwise([0, *_cuts(work, blocks, last_uses), len(work)]):
        made = [result for operation in work[start:stop] for result in operation.results]
        handed_on = graph.outputs if stop == len(work) else [x for x in made if last_uses.get(x, 0) >= stop]
        stretch = Graph((), [*preparations, *work[start:stop]], handed_on).pruned()
        values.update(zip(handed_on, _emit_recomputed(stretch, values)))
    result: Tensor = traced.tree([values.get(output, output) for output in graph.outputs])
    return result


def _apart_from_weights(
    operations: Iterable[Operation], blocks: dict[Value, int]
) -> tuple[list[Operation], list[Operation]]:
    """The operations that only prepare a block's weights, whose results are entered in `blocks`, and the others.

    The first kind go wherever they are needed: a view of a quantised weight must stay beside its product.
    """
    preparations, work = [], []
    for operation in operations:
        is_fixed = all(x in blocks or (x.scope is None and not x.shape) for x in operation.operands)
        if is_fixed and not operation.has_effects:
            blocks.update(dict.fromkeys(operation.results, _block_read_by(operation, blocks)))
            preparations.append(operation)
        else:
            work.append(operation)
    return preparations, work


def _block_read_by(operation: Operation, blocks: Mapping[Value, int]) -> int:
    return max((blocks.get(operand, _NO_BLOCK) for operand in operation.operands), default=_NO_BLOCK)


def _cuts(work: Sequence[Operation], blocks: Mapping[Value, int], last_uses: Mapping[Value, int]) -> list[int]:
    """The first operation of each stretch but the first."""
    changes = [0] * (len(work) + 2)
    for time, operation in enumerate(work):
        for result in operation.results:
            nbytes = largest_size(result.shape) * result.dtype.itemsize
            changes[time + 1] += nbytes
            changes[last_uses.get(result, time) + 1] -= nbytes
    bytes_before = list(accumulate(changes))
    read = [(time, _block_read_by(operation, blocks)) for time, operation in enumerate(work)]
    return [
        min(range(last + 1, first + 1), key=bytes_before.__getitem__)
        for (last, block), (first, following) in pairwise(pair for pair in read if pair[1] != _NO_BLOCK)
        if block != following
    ]


def _emit_recomputed(stretch: Graph, values: Mapping[Value, Value]) -> list[Value]:
    """`values` has what stands in the enclosing trace for those that the stretch takes from outside."""
    inputs = [value for value in stretch.uses() if value in values]
    with Builder() as builder:
        results = replay(Graph(inputs, stretch.operations, stretch.outputs), [values[value] for value in inputs])
    return [result for result in as_recompute(builder, results) if result is not None]
