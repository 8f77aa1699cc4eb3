"""From values to buffers: every operation that does work becomes a node, and the rest become accesses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from einloom._compiler.lowering.access import Access, Buffer, filled, fresh, whole
from einloom._compiler.lowering.assembly import Assembler
from einloom._compiler.lowering.attention_nodes import add_attention, add_paged_attention
from einloom._compiler.lowering.blocks import gather_rows
from einloom._compiler.lowering.contractions import add_contraction, fits_integer_product
from einloom._compiler.lowering.grouped import add_grouped_outer, add_grouped_product, fits_grouped_integer_product
from einloom._compiler.lowering.nodes import (
    Copy,
    Gate,
    InTurn,
    Region,
    RegionWriter,
    Repeat,
)
from einloom._compiler.lowering.recurrences import add_recurrence
from einloom._compiler.lowering.terms import BlockMatrix
from einloom._compiler.lowering.updated_operands import updated_operands
from einloom._control.cond import Cond
from einloom._control.scan import Scan
from einloom._control.while_loop import While
from einloom._ir.builder import build
from einloom._ir.extents import Extent, Shape, product, static_shape, upper_bound
from einloom._ir.graph import Graph, Operation
from einloom._ir.primitive import Primitive
from einloom._ir.value import Value, types_of
from einloom._ops import shapes
from einloom._ops.attention import AttentionFamily
from einloom._ops.contraction import Contract
from einloom._ops.elementwise import Cast, Pointwise, add
from einloom._ops.grouped import GroupedContract, GroupedOuter
from einloom._ops.indexing import Gather, Scatter
from einloom._ops.mpi import MpiCall
from einloom._ops.paged import PagedAttention
from einloom._ops.recurrence import Recurrence
from einloom._ops.reducing import Reduce, identity
from einloom._ops.slice_update import UpdateSlices
from einloom._ops.transfers import Transfer
from einloom._ops.windows import SlidingWindow
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, INT64, DType
from einloom._storage.encoding import Encoding


def dataflow(graph: Graph, encodings: Sequence[Encoding | None] = (), for_blas: bool = False) -> Region:
    """`encodings` are those of the arguments that will be passed in blocks.

    `for_blas` says that it is for a GPU, where a library does most products and attention needs no parts.
    A graph with effects gets one more output, the token that keeps them alive and in order.
    """
    arguments = [_input(value, encoding) for value, encoding in zip_longest(graph.inputs, encodings)]
    region = Region([access.buffer for access in arguments])
    _Translator(region, {}, for_blas).translate(graph, arguments)
    return region


def _input(value: Value, encoding: Encoding | None) -> Access:
    constant, shape = value if value.scope is None else None, static_shape(value.shape)
    if encoding is None or shape is None:
        return whole(Buffer(value.dtype, product(value.shape), constant), value.shape)
    buffer = Buffer(value.dtype, product(shape), constant, BlockMatrix(encoding.format, encoding.depth(shape)))
    order = encoding.stored_order(value.rank)
    return whole(buffer, tuple(shape[axis] for axis in order)).select(shapes.inverse(order))


def _must_round_apart(primitive: Contract | GroupedContract, weight: Access) -> bool:
    """Whether it is in "int8", but no kernel can read its weight in integers."""
    if primitive.precision != "int8":
        return False
    if isinstance(primitive, Contract):
        return not fits_integer_product(primitive, weight)
    return not fits_grouped_integer_product(primitive, weight)


class _Translator:
    def __init__(
        self, region: Region, constants: dict[int, Access], for_blas: bool, token: Access | None = None
    ) -> None:
        self._writer = RegionWriter(region, aligns_records=for_blas)
        self._assembler = Assembler(self._writer)
        self._constants = constants  # by the id of their storage
        self._for_blas = for_blas
        self._token = token  # of the last effect so far

    def translate(self, graph: Graph, arguments: Sequence[Access]) -> None:
        for output in self._inline(graph, arguments):
            self._writer.add_output(output)
        if self._token is not None:
            self._writer.add_output(self._token)

    def _inline(self, graph: Graph, arguments: Sequence[Access]) -> list[Access]:
        accesses = dict(zip(graph.inputs, arguments))
        uses = graph.uses()

        def access(value: Value) -> Access:
            return accesses[value] if value.scope is not None else self._constant(value)

        for operation in graph.operations:
            results: Sequence[Access]
            if all(0 in result.shape for result in operation.results) and not operation.has_effects:
                results = [filled(0, result.dtype, result.shape) for result in operation.results]
            else:
                results = self._operation(operation, [access(operand) for operand in operation.operands])
            for value, result in zip(operation.results, results):
                accesses[value] = result
                if uses[value] > 1:
                    self._assembler.keep_whole(result)
        return list(map(access, graph.outputs))

    def _constant(self, value: Value) -> Access:
        if set(value.shape) <= {1}:
            return filled(value.stored().read().reshape(()), value.dtype, value.shape)
        return self._constants.setdefault(id(value.storage), _input(value, value.type._encoding))

    def _operation(self, operation: Operation, operands: list[Access]) -> Sequence[Access]:
        primitive, writer = operation.primitive, self._writer
        if isinstance(primitive, shapes.Split):
            return [operands[0].window(part.axis, part.start, part.size) for part in primitive.slices()]
        if isinstance(primitive, Scan):
            return self._scan(primitive, operands, operation.results)
        if isinstance(primitive, While):
            return self._while(primitive, operands)
        if isinstance(primitive, Cond):
            return self._cond(primitive, operands, operation.results)
        if isinstance(primitive, Transfer):
            return self._transfer(primitive, operands)
        if primitive.is_effect:
            reads = [writer.stored(operand) for operand in (self._last_token(), *operands)]
            self._token = writer.add(InTurn(primitive), reads, fresh(BOOL, ()))
            return [self._token]
        if isinstance(primitive, AttentionFamily):
            return add_attention(writer, primitive, operands, operation.results, self._for_blas)
        if isinstance(primitive, PagedAttention):
            return [add_paged_attention(writer, primitive, operands, self._for_blas)]
        if isinstance(primitive, Recurrence):
            return add_recurrence(writer, primitive, operands, operation.results)
        if isinstance(primitive, Contract | GroupedContract) and _must_round_apart(primitive, operands[1]):
            in_floats = build(lambda *own: [primitive.with_rounding_apart(*own)], types_of(operation.operands))
            return self._inline(in_floats, operands)
        result = operation.results[0]
        single = self._view(primitive, operands) or self._fusable(primitive, operands, result.dtype, result.shape)
        if single is not None:
            return [single]
        if isinstance(primitive, MpiCall):
            operands = list(map(writer.contiguous, operands))
        results = [fresh(value.dtype, value.shape) for value in operation.results]
        writer.add(primitive, [writer.stored(operand) for operand in operands], *results)
        return results

    def _view(self, primitive: Primitive, operands: list[Access]) -> Access | None:
        """The result of an operation that only moves or widens elements, and so needs no node."""
        match primitive:
            case shapes.Broadcast(shape, axes):
                return operands[0].broadcast(shape, axes)
            case shapes.Permute(order):
                return operands[0].select(order)
            case shapes.Slice(axis, start, size, step):
                return operands[0].window(axis, start, size, step)
            case SlidingWindow(axis, places, width, start=start):
                rest = operands[0].window(axis, start, operands[0].shape[axis])
                shape = (*rest.shape[:axis], places, width, *rest.shape[axis + 1 :])
                return rest.laid_out(shape, primitive.strides(rest.strides))
            case shapes.Pad(axis, _, size, 1) if size == operands[0].shape[axis]:
                return operands[0]
            case shapes.Reshape(shape):
                return self._writer.reshaped(operands[0], shape)
            case shapes.Iota(size):
                return Access(None, INT64, 0, (), ()).laid_out([size], [1])
            case shapes.ExtentValue(extent):
                return Access(None, INT64, extent, (), ())
            case Cast(dtype) if dtypes.widens(operands[0].dtype, dtype):
                return operands[0]._replace(dtype=dtype)
        return None

    def _fusable(self, primitive: Primitive, operands: list[Access], dtype: DType, shape: Shape) -> Access | None:
        """The result of an operation whose nodes may share a kernel with others."""
        writer, result = self._writer, fresh(dtype, shape)
        match primitive:
            case Reduce(kind) if 0 in operands[0].shape:
                return filled(identity(kind, dtype), dtype, shape)
            case Pointwise() if primitive is add and (total := self._assembler.sum_with_padded(operands)):
                return total
            case Pointwise() | Reduce():
                return writer.add(primitive, operands, result)
            case Gather(axis) if rows := gather_rows(writer, operands[0], operands[1], axis):
                return rows
            case Gather():
                return writer.add(primitive, [writer.stored(operand, narrower=True) for operand in operands], result)
            case Scatter():
                table, indices, updates = operands
                writer.add(Copy(), [table], result)
                if 0 not in updates.shape:
                    writer.add(primitive, [updates, writer.stored(indices, narrower=True), result], result)
                return result
            case UpdateSlices():
                (table, updates), box = operands, result
                for own in primitive.slices(table.shape, updates.shape):
                    box = box.window(own.axis, own.start, own.size, own.step)
                if box == result:
                    return updates
                writer.add(Copy(), [table], result)
                writer.add(Copy(), [updates, result], box)
                return result
            case shapes.Concat(axis):
                return self._assembler.concat(operands, axis, result)
            case shapes.Pad():
                return self._assembler.pad(primitive, operands[0], result)
            case Contract() | GroupedContract() | GroupedOuter() if any(0 in own.shape for own in operands):
                return filled(0, dtype, shape)
            case Contract():
                return add_contraction(writer, primitive, operands[0], operands[1], self._for_blas)
            case GroupedContract():
                chained = primitive.one_chain and not self._for_blas  # a GPU's threads share each sum
                return add_grouped_product(writer, replace(primitive, one_chain=chained), *operands)
            case GroupedOuter():
                return add_grouped_outer(writer, primitive, *operands)
        return None

    def _transfer(self, transfer: Transfer, operands: list[Access]) -> Sequence[Access]:
        """It overwrites copies, which cost nothing where the originals die."""
        buffers = list(map(self._writer.copy, operands))
        reads = [self._writer.stored(self._last_token()), *buffers]
        self._token = self._writer.add(InTurn(transfer), reads, fresh(BOOL, ()), *buffers)
        return buffers

    def _scan(self, scan: Scan, operands: list[Access], results: Sequence[Value]) -> Sequence[Access]:
        """The loop's state is a counter, the carries and the stacked outputs, each updated in place if it can be."""
        carries, invariants = operands[: scan.carries], operands[scan.carries :]
        if upper_bound(scan.length) == 0:
            return [*carries, *[filled(0, result.dtype, result.shape) for result in results[scan.carries :]]]
        state = [self._writer.copy(access) for access in (filled(0, INT64, ()), *carries)]
        state += [fresh(result.dtype, result.shape) for result in results[scan.carries :]]
        self._repeat(scan.as_state_update(), state, [*state, *invariants], scan.length)
        return state[1:]

    def _while(self, loop: While, operands: list[Access]) -> Sequence[Access]:
        state = [self._writer.copy(access) for access in operands[: loop.carries]]
        gate = Gate(state[0].buffer, True, loop.vote)
        self._repeat(loop.body, state, [*state, *operands[loop.carries :]], None, gate)
        return state

    def _cond(self, cond: Cond, operands: list[Access], results: Sequence[Value]) -> Sequence[Access]:
        """Both branches fill the same state. A result that is an update of an operand starts out as that operand."""
        flag, arguments = self._writer.copy(operands[0]), operands[1:]
        state: list[Access] = []
        for result, position in zip(results, updated_operands(cond)):
            if position is None or arguments[position].blocks or arguments[position] in state:
                state.append(fresh(result.dtype, result.shape))
                continue
            start = arguments[position]
            state.append(self._writer.copy(start))
            arguments = [state[-1] if argument == start else argument for argument in arguments]
        for wanted, branch in ((True, cond.if_true), (False, cond.if_false)):
            self._repeat(branch, state, arguments, 1, Gate(flag.buffer, wanted, cond.vote))
        return state

    def _repeat(
        self, graph: Graph, state: list[Access], arguments: list[Access], count: Extent | None, gate: Gate | None = None
    ) -> None:
        """Each run of `graph` replaces `state` by its outputs."""
        token = None
        if graph.has_effects:
            token = self._token = self._writer.copy(self._last_token())
            state = [*state, token]
        if not state:
            return
        body = Region([access.buffer for access in state])
        _Translator(body, self._constants, self._for_blas, token).translate(graph, arguments)
        made_inside = {write.source for node in body.nodes for write in node.writes}
        from_outside = [read for node in body.nodes for read in node.reads if read.source not in made_inside]
        flags = [] if gate is None else [whole(gate.flag, ())]
        self._writer.add_as_it_is(Repeat(count, body, gate), [*state, *flags, *from_outside], *state)

    def _last_token(self) -> Access:
        return filled(False, BOOL, ()) if self._token is None else self._token
