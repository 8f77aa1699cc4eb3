"""Contractions, plain and grouped, of floats and of blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from einloom._backends.mlx.arrays import DTYPES, Lazy, number
from einloom._backends.mlx.blocks import Blocks, as_floats
from einloom._ops.contraction import Contract
from einloom._ops.grouped import GroupedContract
from einloom._storage.dtypes import FLOAT32, INT64

_ROWS_FOR_SORTING = 4  # for each matrix. With fewer, Metal's kernel for sorted rows would have tiles nearly empty


def contract(primitive: Contract, a: Lazy | Blocks, b: Lazy | Blocks) -> Lazy:
    if isinstance(a, Blocks) and not isinstance(b, Blocks):
        return contract(replace(primitive, left=primitive.right, right=primitive.left), b, a)
    batch, rows, columns, summed = primitive.groups()
    extents = dict(zip(primitive.left + primitive.right, a.shape + b.shape))

    def matrices(x: Lazy | Blocks, letters: str, *groups: str) -> Lazy:
        ordered = as_floats(x).astype(DTYPES[primitive.dtype]).transpose([letters.index(c) for c in "".join(groups)])
        return ordered.reshape([math.prod(extents[c] for c in group) for group in groups])

    def as_result(product: Lazy, natural: str) -> Lazy:
        return product.reshape([extents[c] for c in natural]).transpose([natural.index(c) for c in primitive.result])

    if isinstance(b, Blocks) and primitive.dtype == FLOAT32 and math.prod(extents[c] for c in batch) == 1:
        stored = "".join(primitive.right[axis] for axis in b.encoding.stored_order(len(b.shape)))
        sums_depth = _sums_depth(b, [primitive.right.index(c) for c in summed], range(len(b.shape)))
        if sums_depth is not None:
            summed, columns = ("".join(c for c in stored if c in own) for own in (summed, columns))
            left = matrices(a, primitive.left, batch + rows, summed)
            return as_result(b.product(left, sums_depth), batch + rows + columns)
    product = matrices(a, primitive.left, batch, rows, summed) @ matrices(b, primitive.right, batch, summed, columns)
    return as_result(product, batch + rows + columns)


def _sums_depth(blocks: Blocks, summed: Sequence[int], of_matrix: range) -> bool | None:
    """Whether the `summed` axes are a matrix's depth or its outputs. None if there is no kernel for that sum."""
    long, depth = {axis for axis in of_matrix if blocks.shape[axis] != 1}, set(blocks.encoding.axes)
    if long.intersection(summed) == depth:
        return True
    matrices = math.prod(blocks.shape[: of_matrix.start])
    return False if long.difference(summed) == depth and blocks.can_sum_outputs(matrices) else None


def grouped_contract(primitive: GroupedContract, rows: Lazy, matrices: Lazy | Blocks, groups: Lazy) -> Lazy:
    count, rank = matrices.shape[0], len(matrices.shape)
    summed, outputs, sums_depth = primitive.summed, primitive.output_axes(rank), None
    if isinstance(matrices, Blocks) and (sums_depth := _sums_depth(matrices, summed, range(1, rank))) is not None:
        stored = matrices.encoding.stored_order(rank)
        summed, outputs = (tuple(axis for axis in stored if axis in own) for own in (summed, outputs))

    by_row = rows.reshape(groups.size, *rows.shape[groups.ndim :]).astype(mx.float32)
    left = by_row.transpose([0, *[1 + primitive.summed.index(axis) for axis in summed]]).reshape(groups.size, 1, -1)
    named = _names_a_matrix(groups, count).reshape(-1)
    own = mx.where(named, groups.reshape(-1), 0).astype(mx.uint32)
    order = mx.argsort(own) if groups.size >= _ROWS_FOR_SORTING * count else None
    if order is not None:
        left, own = left[order], own[order]

    if isinstance(matrices, Blocks) and sums_depth is not None:
        sums = matrices.grouped_product(left, sums_depth, own, are_sorted=order is not None)
    else:
        right = as_floats(matrices).transpose([0, *summed, *outputs]).reshape(count, left.shape[-1], -1)
        sums = _gathered_product(left, right, own, are_sorted=order is not None)

    if order is not None:
        sums = sums[mx.argsort(order)]
    sums = mx.where(named[:, None, None], sums, 0).reshape(groups.size, *[matrices.shape[axis] for axis in outputs])
    sums = sums.transpose([0, *[1 + outputs.index(axis) for axis in sorted(outputs)]])
    return sums.reshape(*groups.shape, *sums.shape[1:])


def _gathered_product(left: Lazy, right: Lazy, groups: Lazy, are_sorted: bool) -> Lazy:
    if right.dtype != mx.float32 and groups.size < len(right):  # MLX would widen every matrix
        return left @ right[groups].astype(mx.float32)
    return mx.gather_mm(left, right.astype(mx.float32), rhs_indices=groups, sorted_indices=are_sorted)


def grouped_outer(left: Lazy, right: Lazy, groups: Lazy, count: int) -> Lazy:
    """Once the rows are sorted, each group's sum is over a segment of them."""
    own = mx.where(_names_a_matrix(groups, count), groups, count).astype(mx.int32).reshape(-1)
    order = mx.argsort(own)
    edges = (own < mx.arange(count + 1)[:, None]).sum(axis=1).astype(mx.uint32)
    a, b = (x.reshape(groups.size, -1)[order].astype(mx.float32) for x in (left, right))
    sums = mx.segmented_mm(a.T, b, mx.stack([edges[:-1], edges[1:]], axis=1))
    return sums.reshape(count, *left.shape[groups.ndim :], *right.shape[groups.ndim :])


def _names_a_matrix(groups: Lazy, count: int) -> Lazy:
    return (groups >= 0) & (groups < number(count, INT64))
