"""Rewrites that leave only operations for which there is a good kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einloom._compiler.lowering.long_reductions import in_two_levels
from einloom._ir.builder import emit_one
from einloom._ir.extents import largest_size
from einloom._ir.primitive import Composite, Primitive
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.attention import Attention, AttentionGradient, AttentionWithLogSumExp
from einloom._ops.contraction import Contract, contract
from einloom._ops.grouped import GroupedContract, GroupedOuter
from einloom._ops.norms import EuclideanNorm
from einloom._ops.paged import PagedAttention
from einloom._ops.recurrence import Recurrence
from einloom._ops.reducing import Reduce
from einloom._ops.reductions import reduce
from einloom._ops.rules import addition
from einloom._ops.running import AlongAxis
from einloom._ops.shapes import broadcast, permute
from einloom._ops.slice_update import UpdateSlices
from einloom._storage import dtypes
from einloom._storage.dtypes import BFLOAT16, BOOL, FLOATS, HALVES


def has_kernel(composite: Composite) -> bool:
    return isinstance(composite, Attention | AttentionWithLogSumExp | AttentionGradient | UpdateSlices)


def has_cpu_kernel(composite: Composite) -> bool:
    only_on_cpu = PagedAttention | GroupedContract | GroupedOuter | Recurrence | AlongAxis | EuclideanNorm
    return has_kernel(composite) or isinstance(composite, only_on_cpu)


def legalize(primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value] | None:
    result = None
    if isinstance(primitive, Contract) and primitive.precision != "int8":
        result = _contraction(primitive, *operands)
    elif isinstance(primitive, GroupedContract | GroupedOuter):
        result = _grouped(primitive, *operands)
    elif isinstance(primitive, EuclideanNorm):
        result = primitive.with_float64(*operands)
    elif isinstance(primitive, Reduce):
        result = in_two_levels(primitive, operands[0])
    return None if result is None else [result]


def _contraction(primitive: Contract, a: Value, b: Value) -> Value | None:
    extents = dict(zip(primitive.left + primitive.right, a.shape + b.shape))
    _, rows, columns, summed = primitive.groups()

    def is_single(letters: str) -> bool:
        return largest_size(tuple(extents[letter] for letter in letters)) == 1

    if primitive.dtype not in FLOATS or is_single(rows + columns) or is_single(summed):
        return _multiply_and_sum(primitive, a, b)
    if primitive.dtype in HALVES:
        wide = contract(a, primitive.left, b, primitive.right, primitive.result, dtypes.FLOAT32)
        return ew.cast(wide, primitive.dtype)
    return None


def _grouped(primitive: GroupedContract | GroupedOuter, a: Value, b: Value, groups: Value) -> Value | None:
    if primitive.precision == "bfloat16":
        return emit_one(replace(primitive, precision=None), ew.cast(a, BFLOAT16), ew.cast(b, BFLOAT16), groups)
    if primitive.dtype in HALVES:
        return ew.cast(emit_one(replace(primitive, dtype=dtypes.FLOAT32), a, b, groups), primitive.dtype)
    return None


def _multiply_and_sum(primitive: Contract, a: Value, b: Value) -> Value:
    """The two fuse into one loop, so the products are never stored."""
    *_, summed = primitive.groups()
    letters = primitive.result + summed
    extents = dict(zip(primitive.left + primitive.right, a.shape + b.shape))
    shape = tuple(extents[letter] for letter in letters)

    def spread(x: Value, own: str) -> Value:
        ordered = permute(x, [own.index(letter) for letter in letters if letter in own])
        return broadcast(ew.cast(ordered, dtypes.arithmetic(primitive.dtype)), shape, sorted(map(letters.index, own)))

    multiply = ew.bitwise_and if primitive.dtype == BOOL else ew.multiply
    products = multiply(spread(a, primitive.left), spread(b, primitive.right))
    sums = reduce(addition(primitive.dtype), products, range(len(primitive.result), len(letters)))
    return ew.cast(sums, primitive.dtype)
