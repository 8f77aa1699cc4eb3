"""What all products of two tensors share: the dtypes of their factors, and their derivative."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._ir.builder import emit, emit_one
from einloom._ir.primitive import Primitive, Tangents
from einloom._ir.value import Value
from einloom._ops.elementwise import cast, total
from einloom._storage.dtypes import DType, widens


def as_factor(x: Value, dtype: DType) -> Value:
    """For a product in `dtype`. A narrower number stays as it is, since widening it is part of the product."""
    return x if widens(x.dtype, dtype) else cast(x, dtype)


def product_rule(
    product: Primitive, operands: Sequence[Value], tangents: Tangents, on_tangents: Primitive | None = None
) -> tuple[Sequence[Value], Tangents]:
    """The JVP of a product of the first two operands. `on_tangents` takes its place there, if that is another."""
    (a, b, *others), (of_a, of_b, *_) = operands, tangents
    results, linear = emit(product, *operands), on_tangents or product
    # Transposing reverses this order, so a weight is last read before its own gradient can replace it.
    by_b = None if of_b is None else emit_one(linear, a, of_b, *others)
    by_a = None if of_a is None else emit_one(linear, of_a, b, *others)
    return results, [total([by_b, by_a])]
