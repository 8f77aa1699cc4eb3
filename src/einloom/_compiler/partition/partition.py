"""The partition pass. It emits each operation once for every local shard, or once if nothing in it is split.

For `tanh(x @ up) @ down`, with the axis "mlp" cut in two and both shards in this process:

    operation          how its result is spread                      emitted
    h = x @ up         `Parts`: the result has the axis              h0 = x @ up0       h1 = x @ up1
    a = tanh(h)        `Parts`, as its operand                       a0 = tanh(h0)      a1 = tanh(h1)
    y = a @ down       `Unreduced`: the axis is summed over          y0 = a0 @ down0    y1 = a1 @ down1
    return y           whole, since a result must be                 y = all_reduce(y0, y1)

Under MPI each rank emits one column. A primitive's `labels` say which of its axes belong together, so this pass needs
no rule for each primitive. A token runs through the collectives, which keeps them in one order on every rank.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from einloom._compiler.partition.axes import SplitAxes
from einloom._compiler.partition.collectives import TOKEN, Transport
from einloom._compiler.partition.replicas import across_replicas
from einloom._compiler.partition.shortcuts import without_collective
from einloom._compiler.partition.spread import Converter, Parts, Spread, Unreduced, part_types
from einloom._control.collectives import Collective
from einloom._control.cond import Cond, branch_on
from einloom._control.recompute import Recompute, as_recompute
from einloom._control.scan import Scan
from einloom._control.while_loop import While, emit_while
from einloom._errors import ShardingError, warn
from einloom._ir.builder import Builder, closed, emit, origin
from einloom._ir.extents import largest_size
from einloom._ir.graph import Graph, Operation
from einloom._ir.primitive import Labels, Piece
from einloom._ir.sharding import Sharding
from einloom._ir.types import TensorType
from einloom._ir.value import Value, scalar, types_of
from einloom._ops.contraction import Contract
from einloom._ops.elementwise import cast
from einloom._ops.grouped import GroupedContract
from einloom._ops.rules import present
from einloom._ops.shapes import Broadcast, Sum, with_extent
from einloom._storage import dtypes
from einloom._storage.layouts import Cut


class Partitioned(NamedTuple):
    """An input or output with a cut stands in `graph` once for each local shard. The last output is the token."""

    graph: Graph
    inputs: list[Cut | None]
    outputs: list[Cut | None]


def partition(graph: Graph, sharding: Sharding, transport: Transport) -> Partitioned:
    axes = SplitAxes(graph, sharding)
    if sharding.checks_names:
        _check_names(set(sharding.granules), axes.names)
    inputs = [axes.cut(value) for value in graph.inputs]
    outputs = [None if sharding.gathers_results else axes.cut(value) for value in graph.outputs]
    with Builder() as builder:
        splitter = _Splitter(axes, Converter(transport, scalar(0, TOKEN.dtype)))
        results = splitter.walk(graph, splitter.add_inputs(builder, graph.inputs, inputs))
        parts = splitter.flattened(results, outputs)
        return Partitioned(closed(builder, [*parts, splitter.convert.token]).pruned(), inputs, outputs)


def _check_names(wanted: set[str], present: set[str]) -> None:
    """One `shard=` may well serve several functions, each with only some of the axes."""
    if missing := sorted(wanted - present):
        found = f"its axes are {', '.join(sorted(present))}" if present else "name its tensors' axes"
        message = f'shard= splits the axis "{missing[0]}", which the function does not have; {found}'
        if wanted.isdisjoint(present):
            raise ShardingError(message)
        warn(message)


class _Choice(NamedTuple):
    """The label along which an operation is split, and the cut of each operand and result that has it."""

    label: Hashable
    operands: list[Cut | None]
    results: list[Cut | None]


class _Splitter:
    def __init__(self, axes: SplitAxes, convert: Converter) -> None:
        self._axes, self.convert, self._transport = axes, convert, convert.transport

    def add_inputs(self, builder: Builder, values: Sequence[Value], cuts: Sequence[Cut | None]) -> list[Spread]:
        types = [part for value, cut in zip(values, cuts) for part in part_types(value.type, cut, self._transport)]
        return self._grouped(iter(builder.add_inputs(types)), cuts)

    def flattened(self, spreads: Sequence[Spread], cuts: Sequence[Cut | None]) -> list[Value]:
        return [part for spread, cut in zip(spreads, cuts) for part in self.convert.parts(spread, cut)]

    def _grouped(self, values: Iterator[Value], cuts: Sequence[Cut | None]) -> list[Spread]:
        count = len(self._transport.local)
        return [next(values) if cut is None else Parts(cut, list(islice(values, count))) for cut in cuts]

    def walk(self, graph: Graph, arguments: Sequence[Spread]) -> list[Spread]:
        spreads = dict(zip(graph.inputs, arguments))
        uses = graph.uses()
        for operation in graph.operations:
            operands = [spreads.get(operand, operand) for operand in operation.operands]
            # Terms that several operations need are summed now, and so only once.
            for i, (value, operand) in enumerate(zip(operation.operands, operands)):
                if isinstance(operand, Unreduced) and (uses[value] > 1 or not self.convert.is_pending(operand)):
                    operands[i] = self.convert.whole(operand)
            with origin(operation):
                spreads.update(zip(operation.results, self._operation(operation, operands)))
        return [spreads.get(output, output) for output in graph.outputs]

    def _operation(self, operation: Operation, operands: list[Spread]) -> Sequence[Spread]:
        primitive, body = operation.primitive, self._axes.bodies.get(operation)
        if isinstance(primitive, Cond):
            return self._cond(primitive, operands, [self._axes.cut(result) for result in operation.results])
        if isinstance(primitive, Collective):
            return across_replicas(primitive, operands, self.convert)
        if primitive.is_effect:
            wholes = list(map(self.convert.whole, operands))
            return emit(primitive, *wholes) if 0 in self._transport.local else []
        if body is not None:
            if isinstance(primitive, While):
                return self._while(primitive, body, operands)
            if isinstance(primitive, Scan):
                return self._scan(primitive, body, operands)
            return self._recompute(body, operands) if isinstance(primitive, Recompute) else self.walk(body, operands)
        if results := without_collective(primitive, operands, self._transport):
            return results
        labels = primitive.labels(*types_of(operation.operands))
        if labels and (choice := next(self._choices(operation, operands, labels), None)):
            return self._split(operation, operands, choice, labels)
        return emit(primitive, *map(self.convert.whole, operands))

    def _choices(self, operation: Operation, operands: Sequence[Spread], labels: Labels) -> Iterator[_Choice]:
        """Best first: as the largest operand is already split, and else as the names ask."""
        values, owns = (*operation.operands, *operation.results), (*labels.operands, *labels.results)
        candidates = [(value, own, x.cut) for value, own, x in zip(values, owns, operands) if isinstance(x, Parts)]
        candidates.sort(key=lambda candidate: -largest_size(candidate[0].shape))
        if not isinstance(operation.primitive, Broadcast):  # which costs nothing whole, and is cut where it is used
            # Splitting a sum of replicated values is worth its all-reduce only for a contraction.
            contracts = isinstance(operation.primitive, Contract | GroupedContract)
            summable = zip(operation.operands, labels.operands) if contracts else ()
            for value, own in (*zip(operation.results, labels.results), *summable):
                candidates += [(value, own, cut) for a in range(value.rank) if (cut := self._axes.cut_along(value, a))]
        for _, own, cut in candidates:
            if (label := own[cut.axis]) is not None:
                axes = [list(other).index(label) if label in other else None for other in owns]
                cuts = [None if axis is None else _scaled(cut, value, axis) for value, axis in zip(values, axes)]
                if [cut is None for cut in cuts] == [axis is None for axis in axes]:
                    yield _Choice(label, cuts[: len(operands)], cuts[len(operands) :])

    def _split(self, operation: Operation, operands: list[Spread], choice: _Choice, labels: Labels) -> list[Spread]:
        parts = [self.convert.parts(operand, cut) for operand, cut in zip(operands, choice.operands)]
        spans = next(filter(None, [*choice.operands, *choice.results])).spans

        def piece_type(result: Value, cut: Cut | None, shard: int) -> TensorType:
            if cut is not None:
                return with_extent(result.type, cut.axis, cut.sizes[shard])
            return replace(result.type, dtype=dtypes.arithmetic(result.dtype)) if labels.kind == "sum" else result.type

        pieces = []
        for i, shard in enumerate(self._transport.local):
            types = [piece_type(result, cut, shard) for result, cut in zip(operation.results, choice.results)]
            own = [part[0 if cut is None else i] for part, cut in zip(parts, choice.operands)]
            if isinstance(operation.primitive, Sum):  # whose pieces are rounded only once they are added up
                own = [cast(own[0], types[0].dtype)]
            piece = Piece(choice.label, spans[shard].start, types)
            pieces.append(operation.primitive.shard(own, piece) or emit(operation.primitive, *own))
        return [
            Unreduced(labels.kind, result.type, values) if cut is None else Parts(cut, values)
            for result, cut, values in zip(operation.results, choice.results, zip(*pieces))
        ]

    def _recompute(self, body: Graph, operands: list[Spread]) -> list[Spread]:
        with Builder() as builder:
            inner = _Splitter(self._axes, self.convert.nested())
            results = inner.walk(body, operands)
        flat = [value for result in results for value in ([result] if isinstance(result, Value) else result.values)]
        token, *rest = filter(None, as_recompute(builder, [inner.convert.token, *flat]))
        self.convert.token, values = token, iter(rest)
        return [
            next(values)
            if isinstance(result, Value)
            else replace(result, values=list(islice(values, len(result.values))))
            for result in results
        ]

    def _scan(self, scan: Scan, body: Graph, operands: list[Spread]) -> list[Spread]:
        """The token becomes the first carry."""
        inputs, carries, rows = [self._axes.cut(x) for x in body.inputs], scan.carries, scan.carries + scan.wholes
        outputs = inputs[:carries] + [self._axes.cut(value) for value in body.outputs[carries:]]
        with Builder() as builder:
            inner = _Splitter(self._axes, Converter(self._transport, builder.add_inputs([TOKEN])[0]))
            parts = inner.flattened(inner.walk(body, inner.add_inputs(builder, body.inputs, inputs)), outputs)
            split_body = closed(builder, [inner.convert.token, *parts])

        def stacked(cuts: Sequence[Cut | None]) -> list[Cut | None]:
            return [cut and cut._replace(axis=cut.axis + 1) for cut in cuts]

        state = self.flattened(operands[:carries], inputs[:carries])
        wholes = self.flattened(operands[carries:rows], inputs[carries:rows])
        sliced = self.flattened(operands[rows:], stacked(inputs[rows:]))
        loop = replace(scan, body=split_body, carries=1 + len(state), wholes=len(wholes))
        self.convert.token, *results = emit(loop, self.convert.token, *state, *wholes, *sliced)
        return self._grouped(iter(results), outputs[:carries] + stacked(outputs[carries:]))

    def _cond(self, cond: Cond, operands: list[Spread], cuts: list[Cut | None]) -> list[Spread]:
        predicate = self.convert.whole(operands[0])

        def split_branch(branch: Graph) -> list[Value]:
            inner = _Splitter(self._axes, self.convert.nested())
            parts = inner.flattened(inner.walk(branch, operands[1:]), cuts)
            return [inner.convert.token, *parts]

        self.convert.token, *results = map(
            present, branch_on(predicate, cond.branches, split_branch, self._transport.vote())
        )
        return self._grouped(iter(results), cuts)

    def _while(self, loop: While, body: Graph, operands: list[Spread]) -> list[Spread]:
        """The token becomes the last carry."""
        cuts = [self._axes.cut(value) for value in body.inputs]
        # Converted before the loop, and not in each iteration.
        wholes = self._grouped(
            iter(self.flattened(operands[loop.carries :], cuts[loop.carries :])), cuts[loop.carries :]
        )
        cuts = cuts[: loop.carries]

        def step(state: list[Value]) -> list[Value]:
            inner = _Splitter(self._axes, Converter(self._transport, state[-1]))
            parts = inner.flattened(inner.walk(body, [*self._grouped(iter(state), cuts), *wholes]), cuts)
            return [*parts, inner.convert.token]

        start = self.flattened(operands, cuts)
        *results, self.convert.token = emit_while([*start, self.convert.token], step, self._transport.vote())
        return self._grouped(iter(results), cuts)


def _scaled(cut: Cut, value: Value, axis: int) -> Cut | None:
    """The same cut on an axis that may have more or fewer elements, if it falls between them."""
    extent, total = value.shape[axis], sum(cut.sizes)
    if not isinstance(extent, int) or not total or any(size * extent % total for size in cut.sizes):
        return None
    return Cut(axis, tuple(size * extent // total for size in cut.sizes))
