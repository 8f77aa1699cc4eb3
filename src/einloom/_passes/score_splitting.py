"""From a traced score function to the graph that attention's kernels run, and the operands that it reads.

Only what differs for each pair of a query and a key stays in the graph. The rest is computed before attention, by
ordinary operations, along just the axes on which it depends:

    s - exp(logs[at.head]) * (at.query - at.key) + table[bucket(at.query - at.key), at.head]

    value                      computed                              the kernel
    exp(logs[at.head])         for each head                         reads it by the query
    at.query - at.key          in the kernel, since that is cheap    subtracts two reads
    table[bucket(...), ...]    for each distance and head            looks it up by the distance

So only the operations that stay have to be elementwise, and the gradients of the others need no rule here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypeGuard

from einloom._errors import ShapeError, located
from einloom._ir.builder import Builder, closed, decomposition, emit_one, origin, result_types
from einloom._ir.extents import Extent, Shape, contiguous_strides, lower_bound, product, upper_bound
from einloom._ir.graph import Graph, Operation
from einloom._ir.primitive import Composite, Primitive
from einloom._ir.types import TensorType
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.attention import AttentionOperands
from einloom._ops.indexing import Gather
from einloom._ops.score_graph import ReadSide, ScoreGraph
from einloom._passes.score_grid import OnGrid, ScoreGrid
from einloom._storage.dtypes import INT32, INT64, DType

# Quicker to compute again for each pair than to look up by the distance.
_CHEAP = {"add", "subtract", "negative", "multiply", "abs", "maximum", "minimum", "where", "astype"}
_CHEAP |= {"equal", "not_equal", "less", "less_equal", "and", "or", "xor", "invert"}
_VIEWS = shapes.Broadcast | shapes.Reshape | shapes.Permute | shapes.Slice


class Visibility(NamedTuple):
    filled: OnGrid  # the number of keys
    causal: bool
    window: int | None


class SplitScore(NamedTuple):
    graph: Graph
    sides: list[ReadSide]
    reads: list[Value]


@dataclass(eq=False)
class _PerPair:
    """A scalar of the kernel's graph. Without a primitive it is the score; a `Gather` has a table and an index."""

    primitive: Primitive | None
    operands: Sequence[_Scalar]
    dtype: DType
    by_distance: OnGrid | None = None  # the same, if only the distance matters to it


_Scalar: TypeAlias = OnGrid | _PerPair


class _TablePart(NamedTuple):
    """A part of a table that differs for each pair, such as `table[index]` on the way to `table[index, at.head]`."""

    table: OnGrid
    offset: _Scalar  # in the table's own elements
    shape: Shape
    strides: Shape


_Placed: TypeAlias = OnGrid | _PerPair | _TablePart


class _NotElementwise(Exception):
    pass


def split_score(
    traced: Graph, captures: Sequence[Value], operands: AttentionOperands[Value], visibility: Visibility
) -> SplitScore:
    """`traced` takes the score, the query's position, the key's, one for each outer axis, and `captures`."""
    splitter = _ScoreSplitter(operands, visibility)
    outer = [splitter.grid.position(axis) for axis in range(splitter.grid.query)]
    score = _PerPair(None, (), operands.q.dtype)
    given = [splitter.grid.place(capture) for capture in captures]
    (result,) = splitter.walk(traced, [score, splitter.query, splitter.key, *outer, *given])
    assert not isinstance(result, _TablePart)
    return splitter.finish(score, result)


class _ScoreSplitter:
    def __init__(self, operands: AttentionOperands[Value], visibility: Visibility) -> None:
        self.grid = grid = ScoreGrid(operands)
        self._operands, self._visibility = operands, visibility
        self._made: list[_PerPair] = []  # in order
        self._queries, self._keys = grid.extents([grid.query, grid.key])
        self._first_query = self._apply(ew.subtract, visibility.filled, grid.number(self._queries))
        self.query = self._apply(ew.add, self._first_query, grid.position(grid.query))
        self.key = grid.position(grid.key)

    def walk(self, graph: Graph, arguments: Sequence[_Placed], inside_composite: bool = False) -> list[_Placed]:
        known = dict(zip(graph.inputs, arguments))

        def placed(value: Value) -> _Placed:
            return known[value] if value in known else self.grid.place(value)

        for operation in graph.operations:
            with origin(operation):
                try:
                    results = self._operation(operation, list(map(placed, operation.operands)))
                except _NotElementwise:
                    if inside_composite:
                        raise
                    raise _refusal(operation) from None
            known.update(zip(operation.results, results))
        return list(map(placed, graph.outputs))

    def _operation(self, operation: Operation, operands: list[_Placed]) -> Sequence[_Placed]:
        primitive, types = operation.primitive, types_of(operation.operands)
        scalars = [x for x in operands if not isinstance(x, _TablePart)]
        all_single = all(product(value.shape) == 1 for value in (*operation.operands, *operation.results))
        if all_single and isinstance(primitive, _VIEWS):
            return operands
        if all_single and isinstance(primitive, ew.Pointwise):
            return [self._elementwise(primitive, scalars)]
        if _can_be_opened(primitive) and not self._is_one_sided(operands):
            return self.walk(decomposition(primitive, types).pruned(), operands, inside_composite=True)
        if len(scalars) == len(operands) and (tabulated := self._tabulated(scalars)) is not None:
            return self.grid.compute(primitive, tabulated, types)
        if isinstance(primitive, Gather | _VIEWS) and not isinstance(operands[0], _PerPair):
            return [self._select(operation, operands[0], operands[1:])]
        raise _NotElementwise

    def _elementwise(self, primitive: Primitive, operands: Sequence[_Scalar]) -> _Scalar:
        if primitive is ew.subtract:
            if operands[0] is self.query and operands[1] is self.key:
                return self._distance
            if operands[0] is self.key and operands[1] is self.query:
                return self._apply(ew.negative, self._distance)
        if isinstance(primitive, ew.CheckIndex) and self._varies_by_pair(operands[0]):
            # Kernels skip pairs that are hidden, so those must not raise anywhere.
            operands = [self._apply(ew.Select(), self._visible, operands[0], self.grid.number(0))]
        return self._apply(primitive, *operands)

    def _varies_by_pair(self, x: _Scalar) -> bool:
        return isinstance(x, _PerPair) or self.grid.distance in x.axes

    def _is_one_sided(self, operands: Sequence[_Placed]) -> bool:
        outside = [x for x in operands if isinstance(x, OnGrid) and not self._varies_by_pair(x)]
        return len(outside) == len(operands) and self.grid.is_small(outside)

    def _tabulated(self, operands: Sequence[_Scalar]) -> list[OnGrid] | None:
        """The operands outside the kernel, if an operation on them can run there."""
        found = [x if isinstance(x, OnGrid) else x.by_distance for x in operands]
        present = [x for x in found if x is not None]
        return present if len(present) == len(found) and self.grid.is_small(present) else None

    def _apply(self, primitive: Primitive, *operands: _Scalar) -> _Scalar:
        """A pointwise primitive, outside the kernel if it can be and that saves work."""
        if (tabulated := self._tabulated(operands)) is None:
            return self._in_kernel(primitive, *operands)
        (outside,) = self.grid.compute(primitive, tabulated, _scalar_types(operands))
        by_pair = [x for x in operands if self._varies_by_pair(x)]
        if not by_pair or primitive.name not in _CHEAP or any(isinstance(x, OnGrid) for x in by_pair):
            return outside
        inside = self._in_kernel(primitive, *operands)
        inside.by_distance = outside
        return inside

    def _in_kernel(self, primitive: Primitive, *operands: _Scalar) -> _PerPair:
        (result,) = result_types(primitive, _scalar_types(operands))
        return self._add(_PerPair(primitive, list(map(self._readable, operands)), result.dtype))

    def _add(self, made: _PerPair) -> _PerPair:
        self._made.append(made)
        return made

    def _difference(self, per_query: _Scalar, per_key: _Scalar) -> _PerPair:
        """In int32 if that holds every position, since a vector has twice as many of those."""
        narrow = INT32 if upper_bound(self._queries + self._keys) < 2**31 else INT64
        difference = self._in_kernel(ew.subtract, *[self._apply(ew.Cast(narrow), x) for x in (per_query, per_key)])
        return self._in_kernel(ew.Cast(INT64), difference)

    @cached_property
    def _distance(self) -> _PerPair:
        grid, distance = self.grid, self._difference(self.query, self.key)
        least = self._apply(ew.subtract, self._first_query, grid.number(self._keys))
        distance.by_distance = _outside(self._apply(ew.add, least, grid.position(grid.distance)))
        return distance

    @cached_property
    def _place_of_distance(self) -> _Scalar:
        grid = self.grid
        return self._difference(self._apply(ew.add, grid.position(grid.query), grid.number(self._keys)), self.key)

    @cached_property
    def _visible(self) -> _Scalar:
        """Whether the bounds and the segments let the query see the key."""
        grid, given = self.grid, self._operands
        rows = range(grid.key)
        conditions = [self._apply(ew.less, self.key, grid.place(given.limit, rows))]
        if given.start is not None:
            conditions.append(self._apply(ew.less_equal, grid.place(given.start, rows), self.key))
        if given.segments is not None:
            of_keys = grid.place(given.segments.of_keys, (*grid.shared, grid.key))
            conditions.append(self._apply(ew.equal, grid.place(given.segments.of_queries, rows), of_keys))
        visible = self._all(conditions)
        if given.segments is None:
            assert isinstance(visible, _PerPair)
            visible.by_distance = self._visible_distances()
        return visible

    def _visible_distances(self) -> OnGrid:
        """Whether some query sees a key at each distance."""
        (filled, causal, window), number = self._visibility, self.grid.number
        distance = self._distance.by_distance
        assert distance is not None
        ordered = [(number(0), filled), (number(-1 if causal else -self._queries), distance), (distance, filled)]
        if window is not None:
            ordered += [(number(-window), distance), (distance, number(window))]
        return _outside(self._all([self._apply(ew.less, low, high) for low, high in ordered]))

    def _all(self, conditions: Sequence[_Scalar]) -> _Scalar:
        result, *others = conditions
        for other in others:
            result = self._apply(ew.bitwise_and, result, other)
        return result

    def _select(self, operation: Operation, source: OnGrid | _TablePart, indices: Sequence[_Placed]) -> _Placed:
        """Indexing, or a view of what indexing gave. Once one element is left, the kernel looks it up."""
        if isinstance(source, OnGrid):
            whole = operation.operands[0].shape
            source = _TablePart(source, self.grid.number(0), whole, contiguous_strides(whole))
        table, offset, shape, strides = source
        axes, wanted = list(zip(shape, strides)), operation.results[0].shape
        match operation.primitive:
            case Gather(axis):
                offset = self._moved(offset, _one_index(indices[0], operation.operands[1]), axes.pop(axis)[1])
            case shapes.Slice(axis, start, size, step):
                offset = self._moved(offset, self.grid.number(start), strides[axis])
                axes[axis] = size, strides[axis] * step
            case shapes.Permute(order):
                axes = [axes[axis] for axis in order]
        long = [(extent, stride) for extent, stride in axes if extent != 1]
        if [extent for extent, _ in long] != [extent for extent in wanted if extent != 1]:
            raise _NotElementwise
        if not long:
            return self._look_up(table, offset)
        return _TablePart(table, offset, wanted, tuple(0 if extent == 1 else long.pop(0)[1] for extent in wanted))

    def _moved(self, offset: _Scalar, index: _Scalar, stride: Extent) -> _Scalar:
        step = index if stride == 1 else self._apply(ew.multiply, index, self.grid.number(stride))
        return step if _is_zero(offset) else self._in_kernel(ew.add, offset, step)

    def _look_up(self, table: OnGrid, offset: _Scalar) -> _PerPair:
        """All that varies within one entry of the shared axes becomes a single axis."""
        grid = self.grid
        inner = [axis for axis in table.axes if axis not in grid.shared]
        entries = product(table.own_shape)
        for axis in reversed(inner):
            if grid.shape[axis] != 1:
                position = self._place_of_distance if axis == grid.distance else grid.position(axis)
                offset, entries = self._moved(offset, position, entries), entries * grid.shape[axis]
        outer = table.axes[: len(table.axes) - len(inner)]
        flat = shapes.reshape(table.value, (*grid.extents(outer), entries))
        if lower_bound(entries) == 0:  # a kernel reads some entry even when the index fails its check
            flat = shapes.concat([flat, shapes.full(0, shapes.with_extent(flat.type, len(outer), 1))], len(outer))
        return self._add(_PerPair(Gather(0), [OnGrid(flat, outer), self._readable(offset)], table.dtype))

    def _readable(self, x: _Scalar) -> _Scalar:
        """As the kernel can have it: by the query, by the key, or else from a table."""
        if isinstance(x, _PerPair) or self._side(x) is not None:
            return x
        return self._look_up(x, self.grid.number(0))

    def _side(self, x: OnGrid) -> ReadSide | None:
        grid = self.grid
        if x.own_shape:
            return None
        inner = [axis for axis in x.axes if axis not in grid.shared]
        if all(axis <= grid.query for axis in inner):
            return "query"
        return "key" if inner == [grid.key] else None

    def finish(self, score: _PerPair, result: _Scalar) -> SplitScore:
        result = self._readable(result)
        needed = {id(result)}
        for made in reversed(self._made):
            if id(made) in needed:
                needed.update(map(id, made.operands))
        kept = [made for made in self._made if id(made) in needed]

        leaves = {id(x): x for x in (result, *(x for made in kept for x in made.operands)) if isinstance(x, OnGrid)}
        read = [x for x in leaves.values() if x.axes or x.own_shape or x.value.scope is not None]
        sides = [self._side(x) or "table" for x in read]
        with Builder() as builder:
            types = [TensorType(score.dtype, ()), *(TensorType(x.dtype, x.own_shape) for x in read)]
            values = {id(x): x.value for x in leaves.values()}
            values.update(zip(map(id, [score, *read]), builder.add_inputs(types)))
            for made in kept:
                assert made.primitive is not None
                values[id(made)] = emit_one(made.primitive, *[values[id(x)] for x in made.operands])
            graph = ScoreGraph(closed(builder, [values[id(result)]]))

        grid = self.grid
        axes = {"query": tuple(range(grid.key)), "key": (*grid.shared, grid.key), "table": grid.shared}
        return SplitScore(graph, sides, [grid.spread(x, axes[side]) for x, side in zip(read, sides)])


def _can_be_opened(primitive: Primitive) -> TypeGuard[Composite]:
    """A rule for the derivative would be lost, unless it is that of the decomposition, as a checkpoint's is."""
    return isinstance(primitive, Composite) and (primitive.recomputed or not primitive.overrides("jvp"))


def _scalar_types(scalars: Sequence[_Scalar]) -> list[TensorType]:
    return [TensorType(x.dtype, ()) for x in scalars]


def _outside(x: _Scalar) -> OnGrid:
    assert isinstance(x, OnGrid)
    return x


def _is_zero(x: _Scalar) -> bool:
    return isinstance(x, OnGrid) and not x.axes and x.value.scope is None and x.value.stored().read() == 0


def _one_index(index: _Placed, given: Value) -> _Scalar:
    if isinstance(index, _TablePart) or product(given.shape) != 1:
        raise _NotElementwise
    return index


def _refusal(operation: Operation) -> ShapeError:
    taken = ", ".join(map(str, types_of(operation.operands)))
    message = (
        f"attention: score must be elementwise, but it applies {operation.primitive.name} to {taken}. What depends on "
        "the score, or on both at.query and at.key, can only meet arithmetic, el.where and the indexing of a tensor "
        "down to one element, and no custom derivative"
    )
    return ShapeError(located(message, operation.location))
