"""Describe each group as a step: a kernel, and the arguments to call it with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from einloom._compiler.lowering import kernels
from einloom._compiler.lowering.access import Access, Buffer, mergeable_runs, merged
from einloom._compiler.lowering.attention_nodes import MergeParts
from einloom._compiler.lowering.attention_steps import attention_kernel, merge_kernel, paged_attention_kernel
from einloom._compiler.lowering.bodies import BodyWriter, Walked
from einloom._compiler.lowering.contractions import NestedProduct
from einloom._compiler.lowering.fusion import Group
from einloom._compiler.lowering.kernels import Kernel
from einloom._compiler.lowering.layouts import Packing
from einloom._compiler.lowering.nodes import (
    Copy,
    DequantiseRows,
    IntegerProduct,
    Node,
    Product,
    RoundRows,
    SortRows,
)
from einloom._compiler.lowering.recurrences import recurrence_kernel
from einloom._compiler.lowering.sinking import is_elementwise_read
from einloom._compiler.lowering.steps import HostCall, Step, StepArguments
from einloom._compiler.lowering.terms import Indexed
from einloom._ir.extents import Shape, upper_bound
from einloom._ops.attention import (
    AttentionFamily,
)
from einloom._ops.grouped import GroupedContract
from einloom._ops.indexing import Scatter
from einloom._ops.mpi import MpiCall
from einloom._ops.paged import PagedAttention
from einloom._ops.recurrence import Recurrence
from einloom._ops.reductions import CumulativeSum, TopIndices
from einloom._ops.rules import other_axes
from einloom._ops.running import AlongAxis
from einloom._storage.dtypes import BFLOAT16

_FEWEST_LANES = 4  # a shorter axis is not worth a vector
_ALWAYS_FILLING = 16  # in a shorter axis, a tail of single elements would take most of the time
_SMALLEST_SQUARE = 4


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
    """What the kernel holds in a term, and so never loads. A node that reads its own result changes what was there."""
    filling = [node for node in group.nodes if all(read.source is not node.writes[0].source for read in node.reads)]
    return {node.writes[0].buffer for node in filling if node.writes[0].is_whole()}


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
            return attention_kernel(node.primitive, node, arguments)
        case MergeParts():
            return merge_kernel(node, arguments)
        case PagedAttention():
            return paged_attention_kernel(node.primitive, node, arguments)
        case Recurrence():
            return recurrence_kernel(node.primitive, node, arguments)
        case GroupedContract():
            return _grouped_product_kernel(node, arguments)
        case MpiCall():
            return _collective_kernel(node.primitive, node, arguments)
        case CumulativeSum(axis) | AlongAxis(axis):
            return _row_kernel(node, axis, arguments)
        case TopIndices():
            return _row_kernel(node, -1, arguments)
        case SortRows():
            return _sort_kernel(node, arguments)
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

    may_be_tiled = not group.reduced and not group.has(Scatter)
    crossing = _crossing(vectorised, kept, trial.walked) if vectorised and may_be_tiled else None

    kept.sort(key=lambda run: (run is vectorised, run is crossing))
    if not isinstance(group.nodes[-1].primitive, Scatter):  # whose additions must keep their order
        reduced.sort(key=lambda run: run is vectorised)
    kept = kept or [[]]
    sizes = arguments.sizes(merged(trial.walked[0].access, kept + reduced).shape)
    body = BodyWriter(group, packing, arguments, kept + reduced).write()
    return kernels.LoopKernel(sizes[: len(kept)], sizes[len(kept) :], along_rows, body, crossing is not None)


def _crossing(vectorised: list[int], runs: Sequence[list[int]], accesses: Sequence[Walked]) -> list[int] | None:
    """The axis along which memory is contiguous that is strided along the vectors, if tiles can make use of it."""

    def is_long(run: list[int]) -> bool:
        return upper_bound(merged(accesses[0].access, [run]).shape[0]) >= _SMALLEST_SQUARE

    def crosses(run: list[int], access: Access) -> bool:
        length, step = merged(access, [run]).shape[0], access.strides[vectorised[-1]]
        return access.strides[run[-1]] == 1 and step not in (-1, 0, 1) and (is_long(run) or step == length)

    in_memory = [access for access, _ in accesses if access.source is not None]
    crossing = (run for run in runs if any(crosses(run, access) for access in in_memory))
    return next(crossing, None) if is_long(vectorised) else None


class _Merit(NamedTuple):
    """Of running vectors along an axis. Earlier fields count first, and more is better."""

    fills_vectors: bool
    long_enough: bool
    few_strided: int
    contiguous: int
    axis: int


def _merit(run: list[int], accesses: Sequence[Walked]) -> _Merit:
    length = upper_bound(merged(accesses[0].access, [run]).shape[0])
    in_memory = [access for access, per_row in accesses if not per_row and access.source is not None]
    strides = [abs(upper_bound(access.strides[run[-1]])) for access in in_memory]
    strided = sum(stride > 1 for stride in strides)
    fills_vectors = length >= _ALWAYS_FILLING or length % _FEWEST_LANES == 0
    return _Merit(fills_vectors, length >= _FEWEST_LANES, -strided, strides.count(1), run[-1])


def _product_kernel(group: Group, packing: Packing, arguments: StepArguments) -> kernels.ProductKernel:
    nodes = [node for node in group.nodes if isinstance(node.primitive, Product)]
    factors = tuple(_factors(node, packing, arguments) for node in nodes)
    (left, right, *_), result, primitive = nodes[0].reads, nodes[0].writes[0], group.products()[0]
    *batch, m, n = arguments.sizes(merged(result, primitive.runs).shape)
    epilogue = BodyWriter(group, packing, arguments, primitive.runs).write()
    kernel = kernels.ProductKernel(result.dtype, tuple(batch), m, n, factors, epilogue, group.has(IntegerProduct))
    if primitive.grouping is None:
        return kernel
    if primitive.grouping.along_depth:
        return kernel._replace(grouping=kernels.GroupedDepth(arguments.ref(primitive.grouping.order.starts)))
    order = kernels.RowOrder(*map(arguments.ref, primitive.grouping.order))
    grouping = kernels.GroupedRows(order, arguments.sizes(left.shape[:-1]))
    return kernel._replace(batch=arguments.sizes(right.shape[:1]), grouping=grouping)


def _factors(node: Node, packing: Packing, arguments: StepArguments) -> kernels.Factors:
    left, right, *_ = node.reads
    paneled = packing.read(node, 1)
    factors = kernels.Factors(
        right=arguments.ref(right) if paneled is None else arguments.ref(paneled.access, paneled.axis),
        left=arguments.ref(left),
        k=arguments.size(right.shape[-2] if isinstance(node.primitive, NestedProduct) else left.shape[-1]),
        in_bfloat16=left.dtype == right.dtype == BFLOAT16,
    )
    if not isinstance(node.primitive, NestedProduct):
        return factors
    first_of_depth = len(left.shape) - node.primitive.depth_axes
    rows, depth = left.shape[len(right.shape) - 2 : first_of_depth], left.shape[first_of_depth:]
    return factors._replace(nesting=kernels.Nesting(arguments.sizes(rows), arguments.sizes(depth)))


def _grouped_product_kernel(node: Node, arguments: StepArguments) -> kernels.GroupedProductKernel:
    (rows, matrices, groups), (output,) = node.reads, node.writes
    count, k, n = arguments.sizes(matrices.shape)
    refs = map(arguments.ref, (rows, matrices, groups, output))
    return kernels.GroupedProductKernel(arguments.size(rows.shape[0]), k, n, count, *refs)


def _sort_kernel(node: Node, arguments: StepArguments) -> kernels.SortKernel:
    (groups,), (_, starts, _) = node.reads, node.writes
    rows, count = arguments.sizes((groups.shape[0], starts.shape[0] - 1))
    return kernels.SortKernel(rows, count, arguments.ref(groups), kernels.RowOrder(*map(arguments.ref, node.writes)))


def _row_kernel(node: Node, axis: int, arguments: StepArguments) -> kernels.RowKernel:
    accesses, shape = (*node.writes, *node.reads), node.reads[0].shape
    along = axis % len(shape)
    runs = mergeable_runs(shape, [access.strides for access in accesses], other_axes(len(shape), [along]))
    target, source, *factors = [merged(access, [*(runs or [[]]), [along]]) for access in accesses]
    *rows, length = arguments.sizes(source.shape)
    results = arguments.size(target.shape[-1])
    refs = map(arguments.ref, (source, target, *factors))
    return kernels.RowKernel(node.primitive.name, tuple(rows), length, results, *refs)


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
