"""Describe each group as a step: a kernel, and the arguments to call it with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from einloom._compiler.lowering import kernels
from einloom._compiler.lowering.access import Access, Buffer, Literal, mergeable_runs, merged
from einloom._compiler.lowering.dataflow import AttentionInParts, Copy, MergeParts, Node, Product
from einloom._compiler.lowering.fusion import Group, elementwise_reads
from einloom._compiler.lowering.kernels import Argument, Kernel, Ref, Size, Term
from einloom._compiler.lowering.layouts import Packing, Paneled, in_panels
from einloom._ir.extents import Extent, Shape, upper_bound
from einloom._ir.primitive import Primitive
from einloom._ops.attention import AttentionFamily, AttentionGradient
from einloom._ops.elementwise import CheckIndex
from einloom._ops.indexing import Gather, Scatter, index_axes
from einloom._ops.mpi import MpiCall
from einloom._ops.reducing import Reduce
from einloom._ops.reductions import CumulativeSum, TopIndices
from einloom._ops.rules import other_axes
from einloom._storage.dtypes import BFLOAT16

StepArgument: TypeAlias = Buffer | Extent | CheckIndex


class HostCall(NamedTuple):
    """A primitive that runs in Python, through its reference. The step's arguments are these accesses' buffers."""

    primitive: Primitive
    operands: Sequence[Access]
    results: Sequence[Access]


class Loop(NamedTuple):
    times: Extent
    steps: list[Step]


@dataclass(eq=False)
class Step:
    work: Kernel | HostCall | Loop
    arguments: Sequence[StepArgument]
    reads: set[Buffer]
    writes: list[Buffer]
    # For a buffer that this step fills: the operands whose memory it may overwrite as it goes.
    in_place: dict[Buffer, list[Buffer]] = field(default_factory=dict)
    only_copies: bool = False
    waits: bool = True  # for all earlier steps; otherwise it may run beside the one before it


def describe(group: Group, packing: Packing) -> Step:
    first = group.nodes[0]
    writer = _Writer(group, packing)
    work: Kernel | HostCall
    if group.shape is not None:
        work = writer.product_kernel() if group.products() else writer.loop_kernel()
    elif isinstance(first.primitive, AttentionFamily):
        work = writer.attention_kernel(first.primitive, first)
    elif isinstance(first.primitive, MergeParts):
        work = writer.merge_kernel(*first.reads)
    elif isinstance(first.primitive, MpiCall):
        work = writer.collective_kernel(first.primitive, first)
    elif isinstance(first.primitive, CumulativeSum | TopIndices):
        work = writer.row_kernel(first)
    else:
        work = HostCall(first.primitive, first.reads, first.writes)
        writer.arguments = [access.buffer for access in (*first.reads, *first.writes)]
    writes = [write for node in group.nodes for write in node.writes if write.buffer in group.stored]
    reads = {a.source for _, _, a in group.reads() if isinstance(a.source, Buffer) and a.source not in writer.computed}
    step = Step(work, writer.arguments, reads, list(dict.fromkeys(write.buffer for write in writes)))
    if group.shape is not None:
        step.in_place = {write.buffer: _overwritable(group, write, reads) for write in writes if write.is_whole()}
        step.only_copies = len(group.nodes) == 1 and isinstance(first.primitive, Copy)
    return step


def _overwritable(group: Group, write: Access, reads: set[Buffer]) -> list[Buffer]:
    """Operands that the kernel reads only at the very position that it then writes."""
    safe: dict[Buffer, bool] = {}
    for node, position, access in group.reads():
        if access.source in reads:
            buffer = access.buffer
            alike = (buffer.dtype, buffer.size) == (write.dtype, write.buffer.size) and access.same_places(write)
            safe[buffer] = safe.get(buffer, True) and alike and position < len(elementwise_reads(node))
    return [buffer for buffer, verdict in safe.items() if verdict]


def _by_query(access: Access, shared: int, queries: int) -> Access:
    """Heads of one group become neighbours, so that a block of rows spans few positions and wastes little on a mask."""
    return access.select([*range(shared), queries, *range(shared, queries), *range(queries + 1, len(access.shape))])


class _Writer:
    def __init__(self, group: Group, packing: Packing) -> None:
        self._group, self._packing = group, packing
        self.arguments: list[StepArgument] = []
        self.computed: dict[object, int] = {}  # the term that holds each buffer made inside the kernel
        self._terms: dict[Term, int] = {}
        self._runs: Sequence[Sequence[int]] = ()
        self._spread: list[tuple[Access, bool]] = []

    def _argument(self, argument: StepArgument) -> Argument:
        if argument not in self.arguments:
            self.arguments.append(argument)
        return Argument(self.arguments.index(argument))

    def _size(self, extent: Extent) -> Size:
        return extent if isinstance(extent, int) else self._argument(extent)

    def _sizes(self, shape: Shape) -> tuple[Size, ...]:
        return tuple(map(self._size, shape))

    def _offset(self, offset: Extent) -> Size:
        """An argument even if static, so that kernels on different slices are the same kernel."""
        return 0 if offset == 0 else self._argument(offset)

    def _ref(self, access: Access, panel_axis: int | None = None) -> Ref:
        base = self._argument(access.buffer)
        return Ref(base, self._offset(access.offset), access.buffer.dtype, self._sizes(access.strides), panel_axis)

    def _paneled(self, node: Node, position: int) -> Paneled | None:
        layout = self._packing.packed.get(node.reads[position].buffer)
        return layout and in_panels(node, position, layout, self._packing.panel_width)

    def _in_loop(self, access: Access, per_row: bool) -> Access:
        """`access` with one stride for each loop of the kernel."""
        shape = self._group.shape
        assert shape is not None
        if per_row:
            access = access.broadcast(shape, other_axes(len(shape), self._group.reduced))
        self._spread.append((access, per_row))
        return merged(access, self._runs)

    def _term(self, term: Term) -> int:
        return self._terms.setdefault(term, len(self._terms))

    def _operand(self, access: Access, per_row: bool) -> int:
        source = access.source
        if source in self.computed:
            term = self.computed[source]
            per_row = list(self._terms)[term].per_row
        elif isinstance(source, Literal):
            term = self._term(Term("literal", source.dtype, (), (source.bits,), per_row))
        elif source is None:
            detail = self._offset(access.offset), self._sizes(self._in_loop(access, per_row).strides)
            term = self._term(Term("position", access.dtype, (), detail, per_row))
        else:
            term = self._term(Term("load", source.dtype, (), (self._ref(self._in_loop(access, per_row)),), per_row))
        if source is None or source.dtype == access.dtype:
            return term
        return self._term(Term("astype", access.dtype, (term,), (), per_row))

    def _indexed(
        self, table: Access, indices: Access, axis: int, per_row: bool, width: int = 0
    ) -> tuple[Ref, kernels.Indexed]:
        own = index_axes(axis, len(table.shape), len(indices.shape))
        rest = table.select(other_axes(len(table.shape), [axis]))
        start = self._in_loop(rest.broadcast(indices.shape, other_axes(len(indices.shape), own)), per_row)
        extent, stride = self._sizes((table.shape[axis], table.strides[axis]))
        return self._ref(start), kernels.Indexed(self._ref(self._in_loop(indices, per_row)), extent, stride, width)

    def _body(self) -> kernels.Body:
        stores, products = [], 0
        for node in self._group.nodes:
            primitive, written, per_row = node.primitive, node.writes[0], node in self._group.per_row
            reads_per_row = per_row and not isinstance(primitive, Reduce)
            operands = tuple(self._operand(access, reads_per_row) for access in elementwise_reads(node))
            if isinstance(primitive, Scatter):
                target, indexed = self._indexed(written, node.reads[1], primitive.axis, False)
                stores.append(kernels.Store(operands[0], target, False, indexed, primitive.add))
                continue
            detail: tuple[object, ...] = ()
            if isinstance(primitive, Gather):
                table, _, width, format_ = self._paneled(node, 0) or (node.reads[0], 0, 0, None)
                start, indexed = self._indexed(table, node.reads[1], primitive.axis, per_row, width)
                detail = start._replace(format=format_), indexed
                operands = (self._term(Term("lookup", table.buffer.dtype, (), detail, per_row)),)
                term = self._term(Term("astype", written.dtype, operands, (), per_row))
            elif isinstance(primitive, Copy):
                term = operands[0]
            else:
                if isinstance(primitive, Product):
                    detail, products = (products,), products + 1
                elif isinstance(primitive, Reduce):
                    detail = (primitive.kind,)
                elif isinstance(primitive, CheckIndex):
                    detail = *self._sizes((primitive.low, primitive.high, primitive.wrap)), self._argument(primitive)
                term = self._term(Term(primitive.name, written.dtype, operands, detail, per_row))
            if written.is_whole():
                self.computed[written.source] = term
            if written.buffer in self._group.stored:
                stores.append(kernels.Store(term, self._ref(self._in_loop(written, per_row)), per_row))
        return kernels.Body(tuple(self._terms), tuple(stores))

    def loop_kernel(self) -> kernels.LoopKernel:
        group = self._group
        assert group.shape is not None
        # A trial run finds every access, from which follow the axes that can merge and the one to vectorise.
        trial = _Writer(group, self._packing)
        trial._body()
        layouts = [access.strides for access, _ in trial._spread]
        walked = [access.strides for access, per_row in trial._spread if not per_row and access.source is not None]
        kept = mergeable_runs(group.shape, layouts, other_axes(len(group.shape), group.reduced))
        reduced = mergeable_runs(group.shape, layouts, group.reduced)
        like = trial._spread[0][0]

        def merit(run: list[int]) -> tuple[bool, int, int, int]:
            long_enough = upper_bound(merged(like, [run]).shape[0]) >= 4
            steps = [abs(upper_bound(strides[run[-1]])) for strides in walked]
            return long_enough, -sum(step > 1 for step in steps), steps.count(1), run[-1]

        best = max(kept + reduced, key=merit, default=None)
        along_rows = best in reduced
        ordered = isinstance(group.nodes[-1].primitive, Scatter)
        for runs in (kept,) if ordered else (kept, reduced):
            runs.sort(key=lambda run: run is best)
        kept = kept or [[]]
        self._runs = kept + reduced
        sizes = self._sizes(merged(like, self._runs).shape)
        return kernels.LoopKernel(sizes[: len(kept)], sizes[len(kept) :], along_rows, self._body())

    def product_kernel(self) -> kernels.ProductKernel:
        nodes = [node for node in self._group.nodes if isinstance(node.primitive, Product)]
        self._runs = self._group.products()[0].runs
        factors = []
        for node in nodes:
            left, paneled = node.reads[0], self._paneled(node, 1)
            right = self._ref(node.reads[1]) if paneled is None else self._ref(paneled.access, paneled.axis)
            right = right._replace(format=paneled.format) if paneled else right
            in_bfloat16 = all(access.dtype == BFLOAT16 for access in node.reads)
            factors.append(kernels.Factors(self._ref(left), right, self._size(left.shape[-1]), in_bfloat16))
        result = nodes[0].writes[0]
        *batch, m, n = self._sizes(merged(result, self._runs).shape)
        return kernels.ProductKernel(result.dtype, tuple(batch), m, n, tuple(factors), self._body())

    def attention_kernel(self, primitive: AttentionFamily, node: Node) -> kernels.AttentionKernel:
        inputs = primitive.unpack(node.reads)
        shared, queries = len(inputs.k.shape) - 2, len(inputs.q.shape) - 2
        partials = node.writes[1] if isinstance(primitive, AttentionInParts) else None

        def per_query(access: Access) -> Ref:
            return self._ref(_by_query(access, shared, queries))

        gradients = None
        if isinstance(primitive, AttentionGradient):
            *saved, cotangent = inputs.rest
            dq, dk, dv = node.writes
            gradients = per_query(cotangent), per_query(dq), self._ref(dk), self._ref(dv)
        else:
            saved = [write for write in node.writes if write is not partials]
        extents = self._sizes(_by_query(inputs.q, shared, queries).shape[:-1])
        keys, dim, value_dim = self._sizes((*inputs.k.shape[-2:], inputs.v.shape[-1]))
        return kernels.AttentionKernel(
            *(extents[:shared], extents[shared:], keys, dim, value_dim, inputs.q.dtype, primitive.scale),
            *(per_query(inputs.q), self._ref(inputs.k), self._ref(inputs.v), per_query(inputs.limit)),
            bias=inputs.bias and per_query(inputs.bias),
            segments=inputs.segments and (per_query(inputs.segments[0]), self._ref(inputs.segments[1])),
            output=per_query(saved[0]),
            logsumexp=per_query(saved[1]) if len(saved) > 1 else None,
            gradients=gradients,
            rounds_weights=primitive.rounds_weights,
            parts=upper_bound(partials.shape[-2]) if partials else 1,
            partials=partials and self._ref(partials),
        )

    def merge_kernel(self, partials: Access, output: Access) -> kernels.MergeKernel:
        shared, parts = len(partials.shape) - 3, upper_bound(partials.shape[-2])
        output = _by_query(output, shared, len(output.shape) - 2)
        sizes = self._sizes(output.shape)
        return kernels.MergeKernel(
            sizes[:shared], sizes[shared:-1], sizes[-1], parts, *map(self._ref, (partials, output))
        )

    def row_kernel(self, node: Node) -> kernels.RowKernel:
        source, target = node.reads[0], node.writes[0]
        *rows, length, count = self._sizes((*source.shape, target.shape[-1]))
        return kernels.RowKernel(node.primitive.name, tuple(rows), length, count, self._ref(source), self._ref(target))

    def collective_kernel(self, call: MpiCall, node: Node) -> kernels.CollectiveKernel:
        (token, source), (next_token, target) = node.reads, node.writes
        for access in (token, next_token):
            self._argument(access.buffer)  # never touched, but a buffer lives only as long as it is an argument
        handles = tuple(map(self._argument, call.handles))
        refs = [self._ref(access.select(())) for access in (source, target)]
        return kernels.CollectiveKernel(call.function, handles, self._size(source.buffer.size), *refs)
