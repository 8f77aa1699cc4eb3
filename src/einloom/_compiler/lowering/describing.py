"""Describe each group as a step: a kernel, and the arguments to call it with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from einloom._compiler.lowering import kernels
from einloom._compiler.lowering.access import Access, Buffer, mergeable_runs, merged
from einloom._compiler.lowering.bodies import BodyWriter, Walked
from einloom._compiler.lowering.fusion import Group, is_elementwise_read
from einloom._compiler.lowering.kernels import Kernel
from einloom._compiler.lowering.layouts import Packing
from einloom._compiler.lowering.nodes import (
    AttentionInParts,
    Copy,
    DequantiseRows,
    FoldPagedParts,
    IntegerProduct,
    MergeParts,
    Node,
    Product,
    RoundRows,
)
from einloom._compiler.lowering.steps import HostCall, Step, StepArguments
from einloom._compiler.lowering.terms import Indexed, Ref
from einloom._ir.extents import Shape, upper_bound
from einloom._ops.attention import (
    AttentionFamily,
    AttentionGradient,
    AttentionWithLogSumExp,
    GradientOperands,
    Segments,
)
from einloom._ops.grouped import GroupedContract
from einloom._ops.indexing import Scatter
from einloom._ops.mpi import MpiCall
from einloom._ops.paged import PagedAttention, PagedOperands
from einloom._ops.reductions import CumulativeSum, TopIndices
from einloom._ops.rules import other_axes
from einloom._storage.dtypes import BFLOAT16

_FEWEST_LANES = 4  # a shorter axis is not worth a vector


def describe(group: Group, packing: Packing) -> Step:
    arguments = StepArguments()
    work = _work(group, packing, arguments)
    writes = [write for node in group.nodes for write in node.writes if write.buffer in group.stored]
    reads = {access.source for _, _, access in group.reads() if isinstance(access.source, Buffer)}
    if group.shape is not None:
        reads -= _computed_inside(group)
    step = Step(work, arguments.listed, reads, list(dict.fromkeys(write.buffer for write in writes)))
    if group.shape is not None:
        step.in_place = {write.buffer: _overwritable(group, write, reads) for write in writes if write.is_whole()}
        step.only_copies = len(group.nodes) == 1 and isinstance(group.nodes[0].primitive, Copy)
    return step


def _computed_inside(group: Group) -> set[Buffer]:
    """What the kernel holds in a term, and so never loads. A scatter only changes part of a buffer."""
    writes = [node.writes[0] for node in group.nodes if not isinstance(node.primitive, Scatter)]
    return {write.buffer for write in writes if write.is_whole()}


def _overwritable(group: Group, write: Access, reads: set[Buffer]) -> list[Buffer]:
    """Operands that the kernel reads only at the very position that it then writes."""
    safe: dict[Buffer, bool] = {}
    for node, position, access in group.reads():
        if access.source in reads:
            buffer = access.buffer
            same_size = buffer.dtype == write.dtype and buffer.size == write.buffer.size
            in_step = same_size and is_elementwise_read(node, position) and access.same_places(write)
            safe[buffer] = safe.get(buffer, True) and in_step
    return [buffer for buffer, is_safe in safe.items() if is_safe]


def _work(group: Group, packing: Packing, arguments: StepArguments) -> Kernel | HostCall:
    if group.products():
        return _product_kernel(group, packing, arguments)
    if group.shape is not None:
        return _loop_kernel(group, group.shape, packing, arguments)
    (node,) = group.nodes
    match node.primitive:
        case AttentionFamily():
            return _attention_kernel(node.primitive, node, arguments)
        case MergeParts():
            return _merge_kernel(node, arguments)
        case PagedAttention():
            return _paged_attention_kernel(node.primitive, node, arguments)
        case GroupedContract():
            return _grouped_product_kernel(node, arguments)
        case MpiCall():
            return _collective_kernel(node.primitive, node, arguments)
        case CumulativeSum() | TopIndices():
            return _row_kernel(node, arguments)
        case RoundRows():
            return _rounding_kernel(node.primitive, node, arguments)
        case DequantiseRows():
            return _dequantise_kernel(node.primitive, node, arguments)
    arguments.listed += [access.buffer for access in (*node.reads, *node.writes)]
    return HostCall(node.primitive, node.reads, node.writes)


def _loop_kernel(group: Group, shape: Shape, packing: Packing, arguments: StepArguments) -> kernels.LoopKernel:
    # A trial run finds every access, from which follow the axes that can merge and the one to vectorise.
    trial = BodyWriter(group, packing, StepArguments())
    trial.write()
    all_strides = [walked.access.strides for walked in trial.walked]
    kept = mergeable_runs(shape, all_strides, other_axes(len(shape), group.reduced))
    reduced = mergeable_runs(shape, all_strides, group.reduced)
    vectorised = max(kept + reduced, key=lambda run: _merit(run, trial.walked), default=None)
    along_rows = vectorised in reduced

    kept.sort(key=lambda run: run is vectorised)
    if not isinstance(group.nodes[-1].primitive, Scatter):  # whose additions must keep their order
        reduced.sort(key=lambda run: run is vectorised)
    kept = kept or [[]]
    sizes = arguments.sizes(merged(trial.walked[0].access, kept + reduced).shape)
    body = BodyWriter(group, packing, arguments, kept + reduced).write()
    return kernels.LoopKernel(sizes[: len(kept)], sizes[len(kept) :], along_rows, body)


class _Merit(NamedTuple):
    """Of running vectors along an axis. Earlier fields count first, and more is better."""

    long_enough: bool
    few_strided: int
    contiguous: int
    axis: int


def _merit(run: list[int], accesses: Sequence[Walked]) -> _Merit:
    length = upper_bound(merged(accesses[0].access, [run]).shape[0])
    in_memory = [access for access, per_row in accesses if not per_row and access.source is not None]
    strides = [abs(upper_bound(access.strides[run[-1]])) for access in in_memory]
    strided = sum(stride > 1 for stride in strides)
    return _Merit(length >= _FEWEST_LANES, -strided, strides.count(1), run[-1])


def _product_kernel(group: Group, packing: Packing, arguments: StepArguments) -> kernels.ProductKernel:
    nodes = [node for node in group.nodes if isinstance(node.primitive, Product)]
    factors = tuple(_factors(node, packing, arguments) for node in nodes)
    result, runs = nodes[0].writes[0], group.products()[0].runs
    *batch, m, n = arguments.sizes(merged(result, runs).shape)
    epilogue = BodyWriter(group, packing, arguments, runs).write()
    return kernels.ProductKernel(result.dtype, tuple(batch), m, n, factors, epilogue, group.has(IntegerProduct))


def _factors(node: Node, packing: Packing, arguments: StepArguments) -> kernels.Factors:
    left, right = node.reads
    paneled = packing.read(node, 1)
    return kernels.Factors(
        right=arguments.ref(right) if paneled is None else arguments.ref(paneled.access, paneled.axis),
        left=arguments.ref(left),
        k=arguments.size(left.shape[-1]),
        in_bfloat16=left.dtype == right.dtype == BFLOAT16,
    )


def _by_query(access: Access, shared: int, queries: int) -> Access:
    """Heads of one group become neighbours, so that a block of rows spans few positions and wastes little on a mask."""
    return access.select([*range(shared), queries, *range(shared, queries), *range(queries + 1, len(access.shape))])


def _attention_kernel(primitive: AttentionFamily, node: Node, arguments: StepArguments) -> kernels.AttentionKernel:
    operands = primitive.unpack(node.reads)
    shared_axes, query_axis = len(operands.k.shape) - 2, len(operands.q.shape) - 2

    def per_query(access: Access) -> Ref:
        return arguments.ref(_by_query(access, shared_axes, query_axis))

    per_key = arguments.ref
    logsumexp = gradients = partials = None
    if isinstance(primitive, AttentionGradient):
        output, logsumexp, cotangent = GradientOperands(*operands.further)
        dq, dk, dv = node.writes
        gradients = kernels.AttentionGradients(per_query(cotangent), per_query(dq), per_key(dk), per_key(dv))
    elif isinstance(primitive, AttentionInParts):
        output, partials = node.writes
    elif isinstance(primitive, AttentionWithLogSumExp):
        output, logsumexp = node.writes
    else:
        (output,) = node.writes

    outer = arguments.sizes(_by_query(operands.q, shared_axes, query_axis).shape[:-1])
    bias, segments = operands.bias, operands.segments
    return kernels.AttentionKernel(
        shared=outer[:shared_axes],
        rows=outer[shared_axes:],
        keys=arguments.size(operands.k.shape[-2]),
        dim=arguments.size(operands.k.shape[-1]),
        value_dim=arguments.size(operands.v.shape[-1]),
        dtype=operands.q.dtype,
        scale=primitive.scale,
        q=per_query(operands.q),
        k=per_key(operands.k),
        v=per_key(operands.v),
        limit=per_query(operands.limit),
        bias=None if bias is None else per_query(bias),
        segments=None if segments is None else Segments(per_query(segments.of_queries), per_key(segments.of_keys)),
        output=per_query(output),
        logsumexp=None if logsumexp is None else per_query(logsumexp),
        gradients=gradients,
        rounds_weights=primitive.rounds_weights,
        parts=1 if partials is None else upper_bound(partials.shape[-2]),
        partials=None if partials is None else arguments.ref(partials),
    )


def _merge_kernel(node: Node, arguments: StepArguments) -> kernels.MergeKernel:
    partials, output = node.reads
    *shared, _, parts, _ = partials.shape
    output = _by_query(output, len(shared), len(output.shape) - 2)
    sizes = arguments.sizes(output.shape)
    return kernels.MergeKernel(
        shared=sizes[: len(shared)],
        rows=sizes[len(shared) : -1],
        value_dim=sizes[-1],
        parts=upper_bound(parts),
        partials=arguments.ref(partials),
        output=arguments.ref(output),
    )


def _paged_attention_kernel(
    primitive: PagedAttention, node: Node, arguments: StepArguments
) -> kernels.PagedAttentionKernel:
    only_folds = isinstance(primitive, FoldPagedParts)
    *reads, output, partials = node.reads if only_folds else (*node.reads, *node.writes)
    operands = PagedOperands(*reads)
    (tokens, heads, group, dim), (sequences, columns) = operands.q.shape, operands.tables.shape
    return kernels.PagedAttentionKernel(
        tokens=arguments.size(tokens),
        heads=arguments.size(heads),
        group=upper_bound(group),
        dim=upper_bound(dim),
        pages=arguments.size(operands.keys.shape[0]),
        sequences=arguments.size(sequences),
        columns=arguments.size(columns),
        dtype=output.dtype,
        scale=primitive.scale,
        **{name: arguments.ref(access) for name, access in operands._asdict().items()},
        output=arguments.ref(output),
        partials=arguments.ref(partials),
        only_folds=only_folds,
    )


def _grouped_product_kernel(node: Node, arguments: StepArguments) -> kernels.GroupedProductKernel:
    (rows, matrices, groups), (output,) = node.reads, node.writes
    count, k, n = arguments.sizes(matrices.shape)
    refs = map(arguments.ref, (rows, matrices, groups, output))
    return kernels.GroupedProductKernel(arguments.size(rows.shape[0]), k, n, count, *refs)


def _row_kernel(node: Node, arguments: StepArguments) -> kernels.RowKernel:
    source, target = node.reads[0], node.writes[0]
    *rows, length = arguments.sizes(source.shape)
    results = arguments.size(target.shape[-1])
    return kernels.RowKernel(
        node.primitive.name, tuple(rows), length, results, arguments.ref(source), arguments.ref(target)
    )


def _rounding_kernel(primitive: RoundRows, node: Node, arguments: StepArguments) -> kernels.RoundingKernel:
    source, target = node.reads[0], node.writes[0]
    rows, depth = arguments.sizes(source.shape[:-1]), upper_bound(source.shape[-1])
    return kernels.RoundingKernel(primitive.format, rows, depth, arguments.ref(source), arguments.ref(target))


def _dequantise_kernel(primitive: DequantiseRows, node: Node, arguments: StepArguments) -> kernels.DequantiseKernel:
    (starts, *indices), target = node.reads, node.writes[0]
    extent, stride = arguments.sizes((primitive.extent, primitive.stride))
    return kernels.DequantiseKernel(
        rows=arguments.sizes(starts.shape),
        depth=upper_bound(target.shape[-1]),
        source=arguments.ref(starts),
        indexed=Indexed(arguments.ref(indices[0]), extent, stride) if indices else None,
        target=arguments.ref(target),
    )


def _collective_kernel(call: MpiCall, node: Node, arguments: StepArguments) -> kernels.CollectiveKernel:
    (token, source), (next_token, target) = node.reads, node.writes
    for access in (token, next_token):
        arguments.add(access.buffer)  # never touched, but a buffer lives only as long as it is an argument
    return kernels.CollectiveKernel(
        function=call.function,
        handles=tuple(map(arguments.add, call.handles)),
        source=arguments.ref(source.select(())),
        target=arguments.ref(target.select(())),
        elements=arguments.size(source.buffer.size),
    )
