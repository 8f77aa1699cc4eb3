"""The nodes that attention becomes, over whole sequences and over pages."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._compiler.lowering.access import Access, filled, fresh, whole
from einloom._compiler.lowering.attention_kernels import (
    MOST_ROWS_IN_PARTS,
    PAGED_PARTIALS,
)
from einloom._compiler.lowering.nodes import Copy, RegionWriter
from einloom._ir.extents import largest_size, lower_bound, product, upper_bound
from einloom._ir.primitive import Primitive
from einloom._ir.value import Value
from einloom._ops import shapes
from einloom._ops.attention import (
    Attention,
    AttentionFamily,
    AttentionGradient,
    AttentionOperands,
)
from einloom._ops.elementwise import add
from einloom._ops.indexing import Scatter
from einloom._ops.paged import PagedAttention
from einloom._ops.rules import other_axes
from einloom._storage import dtypes

_MANY_KEYS = 256  # enough to be worth cutting into parts
_KEY_PARTS = 8
_MANY_ROWS = 512
_GRADIENT_PARTS = {1: 8, 2: 4, 3: 2, 4: 2, 5: 2}  # by the heads of keys, which alone would leave threads idle


class AttentionInParts(Attention):
    """Also writes partial results, which a `MergeParts` reads. See `MergeKernel`."""


class GradientByPairs(AttentionGradient):
    """For each learnt read it writes the cotangent of every pair that is seen, and for a table then the indices."""


class GradientInParts(AttentionGradient):
    """Those of the keys and values are `[*shared, part, keys, dim]`. Each part is the sum over some of the rows."""


class MergeParts(Primitive):
    name = "merge_parts"


class FoldPagedParts(PagedAttention):
    """Reads what a `PagedAttention` read, and then what it wrote. See `PagedAttentionKernel`."""


def add_attention(
    writer: RegionWriter, primitive: AttentionFamily, operands: list[Access], values: Sequence[Value], for_blas: bool
) -> list[Access]:
    # Results lie in memory as their operands do, so that undoing a transposition of heads is free.
    results = [_ordered_like(fresh(value.dtype, value.shape), like) for value, like in zip(values, operands[:3])]
    results += [fresh(value.dtype, value.shape) for value in values[3:]]
    reads = [writer.stored(operand, narrower=operand.dtype in dtypes.FLOATS) for operand in operands]
    may_be_in_parts = isinstance(primitive, Attention) and not for_blas
    partials = _room_for_parts(primitive.unpack(operands)) if may_be_in_parts else None
    if primitive.learnt and for_blas:
        _add_gradient_by_pairs(writer, primitive, reads, results)
    elif not for_blas and (parts := _gradient_parts(primitive, operands)) > 1:
        _add_gradient_in_parts(writer, primitive, reads, results, parts)
    elif partials is None:
        writer.add(primitive, reads, *results)
    else:
        (output,) = results
        writer.add(AttentionInParts(**vars(primitive)), reads, output, partials)
        writer.add(MergeParts(), [partials, output], output)
    return results


def _gradient_parts(primitive: AttentionFamily, operands: list[Access]) -> int:
    """It follows from the shapes, and not from the threads, since it decides the order of a sum."""
    q, k, *_ = operands
    shared = len(k.shape) - 2
    if (
        not isinstance(primitive, AttentionGradient)
        or primitive.learnt
        or largest_size(q.shape[shared:-1]) < _MANY_ROWS
    ):
        return 1
    affordable = 2 * largest_size(q.shape[shared:-2])  # together they are at most twice the size of the queries
    return min(_GRADIENT_PARTS.get(largest_size(k.shape[:shared]), 1), affordable)


def _add_gradient_in_parts(
    writer: RegionWriter, primitive: AttentionFamily, reads: list[Access], results: list[Access], parts: int
) -> None:
    dq, *wholes = results
    stacks = [fresh(result.dtype, (*result.shape[:-2], parts, *result.shape[-2:])) for result in wholes]
    writer.add(GradientInParts(**vars(primitive)), reads, dq, *stacks)
    for stack, result in zip(stacks, wholes):
        axis = len(result.shape) - 2
        others = other_axes(len(stack.shape), [axis])
        total, *terms, last = [stack.window(axis, part, 1).select(others) for part in range(parts)]
        for term in terms:
            total = writer.add(add, [total, term], fresh(result.dtype, result.shape))
        writer.add(add, [total, last], result)


def _add_gradient_by_pairs(
    writer: RegionWriter, primitive: AttentionFamily, reads: list[Access], results: list[Access]
) -> None:
    """On a GPU many blocks meet one element of a read, so further steps add up its gradient, in a fixed order."""
    q, k, *_ = reads
    shape, key_axis, shared = (*q.shape[:-1], k.shape[-2]), len(q.shape) - 1, len(k.shape) - 2
    sides = [primitive.sides[read] for read in primitive.learnt]
    by_pairs = [
        [_zeros(writer, fresh(dtype, shape)) for dtype in ((q.dtype, dtypes.INT64) if side == "table" else (q.dtype,))]
        for side in sides
    ]
    stored = [access for own in by_pairs for access in own]
    writer.add(GradientByPairs(**vars(primitive)), [*reads, *stored], *results[:3], *stored)
    for side, (cotangents, *indices), result in zip(sides, by_pairs, results[3:]):
        if 0 in shape:
            _zeros(writer, result)
        elif side == "table":
            writer.add(Scatter(shared, add=True), [cotangents, *indices, _zeros(writer, result)], result)
        else:
            axes = (key_axis,) if side == "query" else tuple(range(shared, key_axis))
            writer.add(shapes.Sum("sum", axes), [cotangents], result)


def _zeros(writer: RegionWriter, target: Access) -> Access:
    return writer.add(Copy(), [filled(0, target.dtype, target.shape)], target)


def add_paged_attention(
    writer: RegionWriter, primitive: PagedAttention, operands: list[Access], for_blas: bool
) -> Access:
    """A GPU splits the keys into many more parts, so it finds room for them itself, and folds them in the same step."""
    q, keys, values, *others = operands
    reads = [writer.stored(q, narrower=True), *map(writer.contiguous, (keys, values)), *map(writer.stored, others)]
    _, heads, group, dim = q.shape
    room = 0 if for_blas else PAGED_PARTIALS
    output, partials = fresh(q.dtype, q.shape), fresh(q.dtype, (room, heads, group, dim + 2))
    writer.add(primitive, reads, output, partials)
    if for_blas:
        return output
    return writer.add(FoldPagedParts(**vars(primitive)), [*reads, output, partials], output)


def _room_for_parts(operands: AttentionOperands[Access]) -> Access | None:
    """For partial results, if there may be few queries and many keys. `MergeKernel` has their layout."""
    q, k, v = operands.q, operands.k, operands.v
    shared, keys = k.shape[:-2], k.shape[-2]
    rows = product(q.shape[len(shared) : -1])
    as_many_queries_as_keys = keys == q.shape[-2]
    if lower_bound(rows) > MOST_ROWS_IN_PARTS or upper_bound(keys) < _MANY_KEYS or as_many_queries_as_keys:
        return None
    most_rows = min(upper_bound(rows), MOST_ROWS_IN_PARTS)
    return fresh(q.dtype, (*shared, most_rows, _KEY_PARTS, v.shape[-1] + 2))


def _ordered_like(result: Access, like: Access) -> Access:
    """The same buffer, with its outer axes in the order of `like`'s strides."""
    rank = len(result.shape)
    if rank != len(like.shape):
        return result
    outer = sorted(range(rank - 1), key=lambda axis: -abs(upper_bound(like.strides[axis])))
    order = [*outer, rank - 1]
    in_memory = whole(result.buffer, tuple(result.shape[axis] for axis in order))
    return in_memory.select(shapes.inverse(order))
