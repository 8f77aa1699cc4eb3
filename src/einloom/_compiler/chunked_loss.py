"""Cross-entropy of a contraction, without ever holding all of the logits.

The classes are cut into chunks. Each chunk is a checkpoint that computes its own logits and reduces them to three
numbers a row, so the backward pass too rebuilds one chunk at a time. This must run before differentiation.
A frozen head is spared that; see `frozen_head`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from einloom._compiler.frozen_head import HeadLoss, is_head
from einloom._control.recompute import Recompute
from einloom._integers import ceil_div
from einloom._ir.builder import Builder, build, emit, origin
from einloom._ir.extents import largest_size
from einloom._ir.graph import Graph, Operation, with_bodies
from einloom._ir.sharding import Sharding
from einloom._ir.types import TensorType
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops import reductions, shapes
from einloom._ops.contraction import Contract
from einloom._ops.softmax import CrossEntropy, finite_or_zero, peak_and_mass, pick
from einloom._storage.layouts import Cut

_CHUNK = 4096
_NARROWEST = 256  # a multiple of every panel width, so chunks of a packed weight stay packed
_MOST_CHUNKS = 32
_FEWEST_LOGITS = 1 << 21
_MOST_STEPS = 16  # from a contraction to the logits


def chunk_losses(graph: Graph, sharding: Sharding | None = None) -> Graph:
    """`sharding` is how the graph will be split later, which the chunks must suit."""
    if not any(isinstance(primitive, CrossEntropy) for primitive in graph.primitives()):
        return graph
    graph = graph.pruned()
    producers = {result: operation for operation in graph.operations for result in operation.results}
    uses = Counter([*graph.outputs, *[operand for op in graph.operations for operand in set(op.operands)]])
    with Builder() as builder:
        values = dict(zip(graph.inputs, builder.add_inputs(types_of(graph.inputs))))
        for operation in graph.operations:
            primitive = with_bodies(operation.primitive, lambda body: chunk_losses(body, sharding))
            recipe = _Recipe(operation.operands[0], producers, uses) if isinstance(primitive, CrossEntropy) else None
            operands = [values.get(operand, operand) for operand in operation.operands]
            with origin(operation):
                if recipe is not None and recipe.worth_chunking():
                    results = recipe.loss([values.get(leaf, leaf) for leaf, _ in recipe.leaves], operands[1], sharding)
                else:
                    results = emit(primitive, *operands)
            values.update(zip(operation.results, results))
        return builder.finish(values.get(output, output) for output in graph.outputs).pruned()


def _class_axes(operation: Operation, axis: int) -> Sequence[int | None] | None:
    """Where the result's class axis is in each operand, if the operation treats every class by itself."""
    result, operands = operation.results[0], operation.operands
    match operation.primitive:
        case ew.Pointwise():
            return [axis] * len(operands)
        case Contract(left, right, letters):
            return [own.index(letters[axis]) if letters[axis] in own else None for own in (left, right)]
        case shapes.Broadcast(_, axes):
            return [axes.index(axis) if axis in axes else None]
        case shapes.Permute(order):
            return [order[axis]]
        case shapes.Slice(other) if other != axis:
            return [axis]
        case shapes.Reshape() if operands[0].shape[axis - result.rank :] == result.shape[axis:]:
            return [operands[0].rank + axis - result.rank]
    return None


def _is_elementwise(operation: Operation) -> bool:
    """Or only renames its operand, or repeats a number."""
    operand, result = operation.operands[0], operation.results[0]
    match operation.primitive:
        case shapes.Reshape():
            return operand.shape == result.shape
        case shapes.Broadcast():
            return operand.rank == 0
    return isinstance(operation.primitive, ew.Pointwise)


class _Recipe:
    """How the logits are made from contractions whose results nothing else uses."""

    def __init__(self, logits: Value, producers: dict[Value, Operation], uses: Counter[Value]) -> None:
        self._logits, self._producers, self._uses = logits, producers, uses
        self.leaves: dict[tuple[Value, int | None], None] = {}
        self._steps: list[tuple[Operation, int, Sequence[int | None]]] = []
        self._visit(logits, logits.rank - 1, _MOST_STEPS)

    def _visit(self, value: Value, axis: int | None, steps_left: int) -> None:
        operation = self._producers.get(value)
        if operation is not None and axis is not None and self._uses[value] == 1 and steps_left:
            axes = _class_axes(operation, axis)
            if axes is not None:
                further = 0 if isinstance(operation.primitive, Contract) else steps_left - 1
                for operand, own in dict.fromkeys(zip(operation.operands, axes)):
                    self._visit(operand, own, further)
                self._steps.append((operation, axis, axes))
                return
        self.leaves[value, axis] = None

    def worth_chunking(self) -> bool:
        classes = self._logits.shape[-1]
        large = isinstance(classes, int) and classes > _CHUNK and largest_size(self._logits.shape) >= _FEWEST_LOGITS
        return large and any(isinstance(operation.primitive, Contract) for operation, _, _ in self._steps)

    def _windows(self, sharding: Sharding | None) -> list[list[range]]:
        """For each shard, its classes in each chunk. Every chunk takes some from every shard, so that all have work."""
        classes = largest_size(self._logits.shape[-1:])
        name = self._logits.names[-1] if self._logits.names else ""
        spans = Cut(0, sharding.sizes_of(name, classes) if sharding and name in sharding.granules else (classes,)).spans
        longest, unit = max(map(len, spans)), max(_CHUNK >> (len(spans) - 1).bit_length(), _NARROWEST)
        width = ceil_div(longest, unit * _MOST_CHUNKS) * unit
        return [[span[start : start + width] for start in range(0, longest, width)] for span in spans]

    def loss(self, leaves: Sequence[Value], targets: Value, sharding: Sharding | None) -> Sequence[Value]:
        windows, head = self._windows(sharding), self._head()
        if len(windows) > 1 or head is None:
            return self._chunked(windows, leaves, targets)
        given = {leaf: value for (leaf, _), value in zip(self.leaves, leaves)}
        numbers = [leaf for leaf in given if leaf not in head.operands]

        def chunked(x: Value, weight: Value, targets: Value, *others: Value) -> Sequence[Value]:
            own = dict(zip([*head.operands, *numbers], [x, weight, *others]))
            return self._chunked(windows, [own[leaf] for leaf, _ in self.leaves], targets)

        assert isinstance(head.primitive, Contract)
        operands = [*[given[leaf] for leaf in head.operands], targets, *[given[number] for number in numbers]]
        body, finish = build(chunked, types_of(operands)), self._finish(head.results[0], numbers)
        return emit(HeadLoss(body, head.primitive, tuple(windows[0]), finish), *operands)

    def _head(self) -> Operation | None:
        """The product, if each logit follows from one of its elements and from single numbers."""
        products = [operation for operation, _, _ in self._steps if isinstance(operation.primitive, Contract)]
        head, (result,) = products[0], products[0].results
        others = [operation for operation, _, _ in self._steps if operation is not head]
        are_elementwise = all(map(_is_elementwise, others)) and result.dtype == self._logits.dtype
        are_numbers = all(leaf.rank == 0 for leaf, _ in self.leaves if leaf not in head.operands)
        is_once = len(self.leaves) == len({leaf for leaf, _ in self.leaves}) and len(set(head.operands)) == 2
        return head if is_head(head.primitive) and are_elementwise and are_numbers and is_once else None

    def _finish(self, product: Value, numbers: Sequence[Value]) -> Graph:
        """What is done to each element of the product."""

        def finish(*inputs: Value) -> list[Value]:
            values = dict(zip([product, *numbers], inputs))
            for operation, _, _ in self._steps:
                if (result := operation.results[0]) is not product:
                    operands = [values[operand] for operand in operation.operands]
                    computes = isinstance(operation.primitive, ew.Pointwise)
                    values[result] = emit(operation.primitive, *operands)[0] if computes else operands[0]
            return [values[self._logits]]

        return build(finish, [TensorType(value.dtype, ()) for value in (product, *numbers)])

    def _chunked(self, windows: list[list[range]], leaves: Sequence[Value], targets: Value) -> Sequence[Value]:
        count, sizes = len(windows[0]), tuple(len(window) for own in windows for window in own)
        pieces = [
            None if axis is None else emit(shapes.Split(axis, sizes), leaf)
            for leaf, (_, axis) in zip(leaves, self.leaves)
        ]
        chunks: dict[int, Recompute] = {}
        summaries = []
        for i, column in enumerate(zip(*windows)):
            size, operands = sum(map(len, column)), [_places_among(column, targets)]
            for leaf, piece, (_, axis) in zip(leaves, pieces, self.leaves):
                operands.append(leaf if piece is None or axis is None else shapes.concat(piece[i::count], axis))
            if size not in chunks:
                chunks[size] = Recompute(build(lambda *v, size=size: self._summarize(size, *v), types_of(operands)))
            summaries.append(emit(chunks[size], *operands))
        peaks, masses, picks = zip(*summaries)
        peak = finite_or_zero(reduce(ew.maximum, peaks))
        mass = reduce(ew.add, [ew.multiply(own, ew.exp(ew.subtract(top, peak))) for top, own in zip(peaks, masses)])
        return [ew.add(ew.subtract(peak, reduce(ew.add, picks)), ew.log(mass))]

    def _summarize(self, size: int, targets: Value, *leaves: Value) -> Sequence[Value]:
        values = dict(zip(self.leaves, leaves))
        for operation, axis, axes in self._steps:
            primitive, result = operation.primitive, operation.results[0]
            if isinstance(primitive, shapes.Broadcast | shapes.Reshape):
                primitive = replace(primitive, shape=shapes.with_extent(result.type, axis, size).shape)
            values[result, axis] = emit(primitive, *[values[pair] for pair in zip(operation.operands, axes)])[0]
        last = self._logits.rank - 1
        logits = values[self._logits, last]
        top = ew.stop_gradient(reductions.reduce("max", logits, [last]))
        return top, peak_and_mass(logits, [last])[1], pick(logits, targets)


def _places_among(windows: Sequence[range], targets: Value) -> Value:
    """Where each target is when the windows are laid end to end, or some number outside them."""
    places, offset = ew.subtract(targets, windows[0].start), 0
    for before, window in pairwise(windows):
        offset += len(before)
        moved = ew.select(ew.less(targets, window.start), -1, ew.add(targets, offset - window.start))
        places = ew.select(ew.less(targets, before.stop), places, moved)
    return places
