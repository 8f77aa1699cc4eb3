"""From values to buffers: every operation that does work becomes a node, and the rest become accesses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from einloom._compiler.lowering.access import Access, Buffer, Literal, fresh, mergeable_runs, merged, whole
from einloom._compiler.lowering.kernels import MOST_ROWS_IN_PARTS
from einloom._compiler.lowering.matmul import plan_matmul
from einloom._control.scan import Scan
from einloom._ir.extents import Extent, Shape, largest_size, lower_bound, product, upper_bound
from einloom._ir.graph import Graph, Operation
from einloom._ir.primitive import Primitive
from einloom._ir.value import Value, scalar
from einloom._ops import shapes
from einloom._ops.attention import Attention, AttentionFamily
from einloom._ops.contraction import Contract
from einloom._ops.elementwise import Cast, Pointwise
from einloom._ops.indexing import Gather, Scatter
from einloom._ops.mpi import MpiCall
from einloom._ops.reducing import Reduce, identity
from einloom._storage import dtypes
from einloom._storage.dtypes import INT64, DType

_NARROW = 4  # a product with no more columns than this wastes most of each vector
_MANY_KEYS, _KEY_PARTS = 256, 8
_ENOUGH_ROWS = 32  # to repay packing the other operand


class Copy(Pointwise):
    name = "copy"


@dataclass(frozen=True)
class Product(Primitive):
    """Reads `[*batch, m, k]` and `[*batch, k, n]`. `runs` lists the result's axes in each of `[*batch, m, n]`."""

    name = "product"
    runs: tuple[tuple[int, ...], ...]


class AttentionInParts(Attention):
    """Also writes partial results, which a `MergeParts` reads. See `kernels.MergeKernel`."""


class MergeParts(Primitive):
    name = "merge_parts"


@dataclass(eq=False)
class Region:
    """Straight-line nodes. In a loop's body, each of `outputs` replaces one of `inputs` for the next iteration."""

    inputs: list[Buffer]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)


@dataclass(eq=False)
class Repeat(Primitive):
    name = "repeat"
    count: Extent
    body: Region


@dataclass(eq=False)
class Node:
    """A node that changes part of a buffer which another has filled lists that buffer among its `reads` too."""

    primitive: Primitive
    reads: Sequence[Access]
    writes: Sequence[Access]


def dataflow(graph: Graph, for_blas: bool = False) -> Region:
    """A BLAS library takes products of any shape well, so `for_blas` they keep their result's order instead."""
    arguments = [fresh(value.dtype, value.shape) for value in graph.inputs]
    region = Region([access.buffer for access in arguments])
    _Translator(region, {}, for_blas).translate(graph, arguments)
    return region


def _filled(number: object, dtype: DType, shape: Shape) -> Access:
    bits = scalar(number, dtype).stored().read().tobytes()
    return Access(Literal(dtype, bits), dtype, 0, shape, (0,) * len(shape))


class _Translator:
    def __init__(self, region: Region, constants: dict[int, Buffer], for_blas: bool) -> None:
        self._region, self._for_blas = region, for_blas
        self._constants = constants
        self._written: set[Buffer] = set()

    def translate(self, graph: Graph, arguments: Sequence[Access]) -> None:
        accesses = dict(zip(graph.inputs, arguments))

        def access(value: Value) -> Access:
            return accesses[value] if value.scope is not None else self._constant(value)

        for operation in graph.operations:
            results: Sequence[Access]
            if all(0 in result.shape for result in operation.results):
                results = [_filled(0, result.dtype, result.shape) for result in operation.results]
            else:
                results = self._operation(operation, [access(operand) for operand in operation.operands])
            accesses.update(zip(operation.results, results))
        for output in map(access, graph.outputs):
            # Each output needs a buffer of its own that this region fills.
            if not output.is_whole() or output.buffer not in self._written:
                output = self._copy(output)
            self._written.discard(output.buffer)
            self._region.outputs.append(output.buffer)

    def _constant(self, value: Value) -> Access:
        if set(value.shape) <= {1}:
            return _filled(value.stored().read().reshape(()), value.dtype, value.shape)
        buffer = self._constants.setdefault(id(value.storage), Buffer(value.dtype, product(value.shape), value))
        return whole(buffer, value.shape)

    def _add(self, primitive: Primitive, reads: Sequence[Access], *writes: Access) -> Access:
        if not all(0 in write.shape for write in writes):
            self._region.nodes.append(Node(primitive, reads, writes))
        self._written.update(write.buffer for write in writes)
        return writes[0]

    def _copy(self, access: Access) -> Access:
        return self._add(Copy(), [access], fresh(access.dtype, access.shape))

    def _stored(self, access: Access, *, narrower: bool = False) -> Access:
        """`access` as memory, for kernels that read through a pointer. Repeated elements are stored once."""
        if isinstance(access.source, Buffer) and (narrower or access.source.dtype == access.dtype):
            return access
        varying = [axis for axis, stride in enumerate(access.strides) if stride != 0]
        return self._copy(access.select(varying)).broadcast(access.shape, varying)

    def _operation(self, operation: Operation, operands: list[Access]) -> Sequence[Access]:
        primitive = operation.primitive
        if isinstance(primitive, shapes.Split):
            return [operands[0].window(part.axis, part.start, part.size) for part in primitive.slices()]
        if isinstance(primitive, Scan):
            return self._scan(primitive, operands, operation.results)
        if isinstance(primitive, MpiCall):
            operands = [operand if operand.is_whole() else self._copy(operand) for operand in operands]
        result = operation.results[0]
        single = self._view(primitive, operands) or self._fusable(primitive, operands, result.dtype, result.shape)
        if single is not None:
            return [single]
        attention = isinstance(primitive, AttentionFamily)
        results = [fresh(value.dtype, value.shape) for value in operation.results]
        if attention:
            # Results lie in memory as their operands do, so that undoing a transposition of heads is free.
            results = [_ordered_like(result, like) for result, like in zip(results, operands)]
        reads = [self._stored(x, narrower=attention and x.dtype in dtypes.FLOATS) for x in operands]
        if isinstance(primitive, Attention) and not self._for_blas and (partials := _partials(*operands[:3])):
            self._add(AttentionInParts(**vars(primitive)), reads, results[0], partials)
            self._add(MergeParts(), [partials, results[0]], results[0])
        else:
            self._add(primitive, reads, *results)
        return results

    def _view(self, primitive: Primitive, operands: list[Access]) -> Access | None:
        match primitive:
            case shapes.Broadcast(shape, axes):
                return operands[0].broadcast(shape, axes)
            case shapes.Permute(order):
                return operands[0].select(order)
            case shapes.Slice(axis, start, size, step):
                return operands[0].window(axis, start, size, step)
            case shapes.Pad(axis, _, size, 1) if size == operands[0].shape[axis]:
                return operands[0]
            case shapes.Reshape(shape):
                return operands[0].reshape(shape) or whole(self._copy(operands[0]).buffer, shape)
            case shapes.Iota(size):
                return Access(None, INT64, 0, (), ()).laid_out([size], [1])
            case shapes.ExtentValue(extent):
                return Access(None, INT64, extent, (), ())
            case Cast(dtype) if dtypes.widens(operands[0].dtype, dtype):
                return operands[0]._replace(dtype=dtype)
        return None

    def _fusable(self, primitive: Primitive, operands: list[Access], dtype: DType, shape: Shape) -> Access | None:
        result = fresh(dtype, shape)
        match primitive:
            case Reduce(kind) if 0 in operands[0].shape:
                return _filled(identity(kind, dtype), dtype, shape)
            case Pointwise() | Reduce():
                return self._add(primitive, operands, result)
            case Gather():
                return self._add(primitive, [self._stored(operand, narrower=True) for operand in operands], result)
            case Scatter():
                table, indices, updates = operands
                self._add(Copy(), [table], result)
                if 0 not in updates.shape:
                    self._add(primitive, [updates, self._stored(indices, narrower=True), result], result)
                return result
            case shapes.Concat(axis):
                start: Extent = 0
                for part in operands:
                    self._add(Copy(), [part], result.window(axis, start, part.shape[axis]))
                    start = start + part.shape[axis]
                return result
            case shapes.Pad(axis, start, _, step):
                self._add(Copy(), [_filled(0, dtype, shape)], result)
                self._add(Copy(), [operands[0], result], result.window(axis, start, operands[0].shape[axis], step))
                return result
            case Contract():
                return _filled(0, dtype, shape) if 0 in operands[0].shape else self._contraction(primitive, *operands)
        return None

    def _contraction(self, primitive: Contract, a: Access, b: Access) -> Access:
        left, right, result = primitive.left, primitive.right, primitive.result
        batch, rows, columns, summed = primitive.groups()
        extents = dict(zip(left + right, a.shape + b.shape))
        m, n = [largest_size(tuple(extents[letter] for letter in group)) for group in (rows, columns)]
        last = next(letter for letter in reversed(result) if letter in rows + columns and extents[letter] != 1)
        # Vectors run along the columns: take the side that is wide enough, and else the one that the result ends in.
        if m > n if min(m, n) <= _NARROW and not self._for_blas else last in rows:
            a, b, left, right, rows, columns = b, a, right, left, columns, rows

        def ordered(access: Access, own: str, wanted: str) -> Access:
            return access.select([own.index(letter) for letter in wanted])

        def with_one_depth(access: Access, own: str, outer: str) -> Access:
            access = self._stored(ordered(access, own, outer + summed), narrower=True)
            shape = (*access.shape[: len(outer)], product(access.shape[len(outer) :]))
            return access.reshape(shape) or whole(self._copy(access).buffer, shape)

        a, b = with_one_depth(a, left, batch + rows), with_one_depth(b, right, batch + columns)

        def last_run(access: Access, own: str) -> str:
            runs = mergeable_runs(access.shape, [access.strides], range(len(batch), len(batch + own)))
            return "".join((batch + own)[axis] for axis in runs[-1]) if runs else ""

        # Axes that do not fold into the rows or the columns become batch axes along which the other side broadcasts.
        down, across = last_run(a, rows), last_run(b, columns)
        # Folding rows from both sides of a batch axis would leave the result in another order, and so cost a copy.
        inner = "".join(takewhile(lambda c: c in down + across or extents[c] == 1, reversed(result)))
        unbroken = "".join(letter for letter in down if letter in inner)
        fewest = lower_bound(product(map(extents.__getitem__, unbroken)))
        if down.endswith(unbroken) and fewest >= (2 if self._for_blas else _ENOUGH_ROWS):
            down = unbroken
        outer = [letter for letter in result if letter not in down + across and extents[letter] != 1]
        order = "".join(outer) + down + across
        order = result if order == "".join(c for c in result if extents[c] != 1) else order
        order += "".join(letter for letter in result if letter not in order)

        def matrices(access: Access, own: str, run: str) -> Access:
            runs = [[own.index(letter) for letter in group if letter in own] for group in (*outer, run)]
            return merged(access, [*runs, [len(own)]])

        a, b = matrices(a, batch + rows, down), matrices(b, batch + columns, across)
        b = b.select([*range(len(outer)), len(outer) + 1, len(outer)])
        plan = plan_matmul(a.shape, b.shape, a.strides, b.strides)
        reads = [
            a.laid_out((*plan.batch, plan.m, plan.k), plan.left_strides + a.strides[-2:]),
            b.laid_out((*plan.batch, plan.k, plan.n), plan.right_strides + b.strides[-2:]),
        ]
        runs = tuple(tuple(map(order.index, group)) for group in (*outer, down, across))
        written = self._add(Product(runs), reads, fresh(primitive.dtype, tuple(extents[c] for c in order)))
        return ordered(written, order, result)

    def _scan(self, scan: Scan, operands: list[Access], results: Sequence[Value]) -> Sequence[Access]:
        """The loop's state is a counter, the carries and the stacked outputs, each updated in place if it can be."""
        carries, invariants = operands[: scan.carries], operands[scan.carries :]
        blanks = [_filled(0, result.dtype, result.shape) for result in results[scan.carries :]]
        state = [self._copy(access) for access in (_filled(0, INT64, ()), *carries, *blanks)]
        if upper_bound(scan.length) > 0:
            body = Region([access.buffer for access in state])
            _Translator(body, self._constants, self._for_blas).translate(scan.as_state_update(), [*state, *invariants])
            used = [read for node in body.nodes for read in node.reads]
            inner = {write.source for node in body.nodes for write in node.writes}
            self._add(Repeat(scan.length, body), state + [read for read in used if read.source not in inner], *state)
        return state[1:]


def _partials(q: Access, k: Access, v: Access) -> Access | None:
    """Room for partial results, if there may be few queries and many keys."""
    shared, keys = k.shape[:-2], k.shape[-2]
    rows = product(q.shape[len(shared) : -1])
    if lower_bound(rows) > MOST_ROWS_IN_PARTS or upper_bound(keys) < _MANY_KEYS or keys == q.shape[-2]:
        return None
    return fresh(q.dtype, (*shared, min(upper_bound(rows), MOST_ROWS_IN_PARTS), _KEY_PARTS, v.shape[-1] + 2))


def _ordered_like(result: Access, like: Access) -> Access:
    rank = len(result.shape)
    if rank != len(like.shape):
        return result
    order = [*sorted(range(rank - 1), key=lambda axis: -abs(upper_bound(like.strides[axis]))), rank - 1]
    return whole(result.buffer, tuple(result.shape[axis] for axis in order)).select(shapes.inverse(order))
