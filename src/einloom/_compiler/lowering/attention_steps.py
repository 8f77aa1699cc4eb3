"""Describes attention's nodes as kernels."""

from __future__ import annotations

from collections.abc import Callable

from einloom._compiler.lowering.access import Access
from einloom._compiler.lowering.attention_kernels import (
    AttentionGradients,
    AttentionKernel,
    MergeKernel,
    PagedAttentionKernel,
    ScoreBody,
)
from einloom._compiler.lowering.attention_nodes import (
    AttentionInParts,
    FoldPagedParts,
    GradientByPairs,
    GradientInParts,
)
from einloom._compiler.lowering.attention_terms import score_body
from einloom._compiler.lowering.nodes import Node
from einloom._compiler.lowering.steps import StepArguments
from einloom._compiler.lowering.terms import Ref
from einloom._ir.extents import upper_bound
from einloom._ops.attention import (
    AttentionFamily,
    AttentionGradient,
    AttentionWithLogSumExp,
    GradientOperands,
    Segments,
)
from einloom._ops.paged import PagedAttention, PagedOperands


def _by_query(access: Access, shared: int, queries: int) -> Access:
    """Heads of one group become neighbours, so that a block of rows spans few positions and wastes little on a mask."""
    return access.select([*range(shared), queries, *range(shared, queries), *range(queries + 1, len(access.shape))])


def attention_kernel(primitive: AttentionFamily, node: Node, arguments: StepArguments) -> AttentionKernel:
    operands = primitive.unpack(node.reads)
    shared_axes, query_axis = len(operands.k.shape) - 2, len(operands.q.shape) - 2

    def per_query(access: Access) -> Ref:
        return arguments.ref(_by_query(access, shared_axes, query_axis))

    def if_given(access: Access | None) -> Ref | None:
        return None if access is None else per_query(access)

    per_key = arguments.ref
    logsumexp = gradients = partials = None
    parts = 1
    if isinstance(primitive, AttentionGradient):
        output, logsumexp, cotangent = GradientOperands(*operands.further[:3])
        dq, dk, dv = node.writes[:3]
        gradients = AttentionGradients(per_query(cotangent), per_query(dq), per_key(dk), per_key(dv))
        parts = upper_bound(dk.shape[-3]) if isinstance(primitive, GradientInParts) else 1
    elif isinstance(primitive, AttentionInParts):
        output, partials = node.writes
        parts = upper_bound(partials.shape[-2])
    elif isinstance(primitive, AttentionWithLogSumExp):
        output, logsumexp = node.writes
    else:
        (output,) = node.writes

    outer = arguments.sizes(_by_query(operands.q, shared_axes, query_axis).shape[:-1])
    segments = operands.segments
    return AttentionKernel(
        shared=outer[:shared_axes],
        rows=outer[shared_axes:],
        keys=arguments.size(operands.k.shape[-2]),
        dim=arguments.size(operands.k.shape[-1]),
        value_dim=arguments.size(operands.v.shape[-1]),
        dtype=operands.q.dtype,
        scoring=primitive.scoring,
        q=per_query(operands.q),
        k=per_key(operands.k),
        v=per_key(operands.v),
        limit=per_query(operands.limit),
        start=if_given(operands.start),
        sinks=if_given(operands.sinks),
        bias=if_given(operands.bias),
        segments=None if segments is None else Segments(per_query(segments.of_queries), per_key(segments.of_keys)),
        output=per_query(output),
        logsumexp=if_given(logsumexp),
        gradients=gradients,
        rounds_weights=primitive.rounds_weights,
        parts=parts,
        partials=None if partials is None else arguments.ref(partials),
        score=None if primitive.score is None else _score(primitive, node, arguments, per_query),
    )


def _score(
    primitive: AttentionFamily, node: Node, arguments: StepArguments, per_query: Callable[[Access], Ref]
) -> ScoreBody:
    def like_read(number: int, access: Access) -> Ref:
        return per_query(access) if primitive.sides[number] == "query" else arguments.ref(access)

    sources = [like_read(number, access) for number, access in enumerate(primitive.unpack(node.reads).reads)]
    score = score_body(primitive, sources, arguments)
    reads, written = list(score.reads), iter(node.writes[3:])
    for number in primitive.learnt:
        if isinstance(primitive, GradientByPairs):
            gradient, indices = per_query(next(written)), None
            if primitive.sides[number] == "table":
                indices = per_query(next(written))
            reads[number] = reads[number]._replace(gradient=gradient, indices=indices)
        else:
            reads[number] = reads[number]._replace(gradient=like_read(number, next(written)))
    return score._replace(reads=tuple(reads))


def merge_kernel(node: Node, arguments: StepArguments) -> MergeKernel:
    partials, output = node.reads
    *shared, _, parts, _ = partials.shape
    output = _by_query(output, len(shared), len(output.shape) - 2)
    sizes = arguments.sizes(output.shape)
    return MergeKernel(
        shared=sizes[: len(shared)],
        rows=sizes[len(shared) : -1],
        value_dim=sizes[-1],
        parts=upper_bound(parts),
        partials=arguments.ref(partials),
        output=arguments.ref(output),
    )


def paged_attention_kernel(primitive: PagedAttention, node: Node, arguments: StepArguments) -> PagedAttentionKernel:
    only_folds = isinstance(primitive, FoldPagedParts)
    *reads, output, partials = node.reads if only_folds else (*node.reads, *node.writes)
    operands = PagedOperands(*reads)
    (tokens, heads, group, dim), (sequences, columns) = operands.q.shape, operands.tables.shape
    return PagedAttentionKernel(
        tokens=arguments.size(tokens),
        heads=arguments.size(heads),
        group=upper_bound(group),
        dim=upper_bound(dim),
        pages=arguments.size(operands.keys.shape[0]),
        sequences=arguments.size(sequences),
        columns=arguments.size(columns),
        dtype=output.dtype,
        scoring=primitive.scoring,
        window=primitive.window,
        **PagedOperands(*map(arguments.ref, reads))._asdict(),
        output=arguments.ref(output),
        partials=arguments.ref(partials),
        only_folds=only_folds,
    )
