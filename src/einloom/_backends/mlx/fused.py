"""Which composites stay whole, since MLX has kernels for them."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._backends.mlx.rope import RopeAt, positions_and_frequencies
from einloom._compiler import pipeline
from einloom._compiler.lowering.legalize import legalize
from einloom._ir.builder import context, emit
from einloom._ir.extents import lower_bound
from einloom._ir.graph import Graph
from einloom._ir.primitive import Composite, Primitive
from einloom._ir.value import Value
from einloom._ops.attention import Attention
from einloom._ops.contraction import Contract
from einloom._ops.grouped import GroupedContract, GroupedOuter
from einloom._ops.layers import Normalize, Rope
from einloom._ops.paged import PagedAttention
from einloom._storage.dtypes import FLOAT32, FLOAT64


def for_mlx(graph: Graph) -> Graph:
    return pipeline.optimise(graph, _has_fast_kernel, _rewrite)


def _has_fast_kernel(composite: Composite) -> bool:
    return isinstance(composite, Attention | PagedAttention | GroupedContract | GroupedOuter | Normalize | Rope)


def _rewrite(primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value] | None:
    if isinstance(primitive, Contract | GroupedContract) and primitive.precision == "int8":
        return [primitive.with_rounding_apart(*operands)]
    if not isinstance(primitive, Composite):
        return legalize(primitive, operands)
    x, is_filled = operands[0], all(lower_bound(extent) > 0 for operand in operands for extent in operand.shape)
    if isinstance(primitive, GroupedContract | GroupedOuter):
        if is_filled and primitive.dtype != FLOAT64:
            return legalize(primitive, operands)
    elif is_filled and x.dtype == FLOAT32:
        if isinstance(primitive, Rope):
            assert context.builder is not None
            if found := positions_and_frequencies(operands[1], operands[2], context.builder.producers):
                return emit(RopeAt(primitive.interleaved), x, *found)
        elif isinstance(primitive, Attention):
            if primitive.scoring.only_scales and primitive.score is None and not primitive.has_sinks:
                return None
        elif not isinstance(primitive, Normalize) or primitive.axes == (x.rank - 1,):
            return None
    return primitive.decompose(*operands)
