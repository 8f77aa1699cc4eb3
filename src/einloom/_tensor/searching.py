"""Looking values up in a table, by binary search."""

from __future__ import annotations

from itertools import pairwise

from einloom._integers import ceil_div
from einloom._ir.builder import emit_one
from einloom._ir.extents import largest_size, lower_bound, product, upper_bound
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import reductions, shapes
from einloom._ops.indexing import Gather
from einloom._storage import dtypes
from einloom._storage.dtypes import FLOAT64, FLOATS, INT64, INTEGERS, UINT64
from einloom._tensor.sorting import sort
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.bare import BareTensor, Operand
from einloom._tensor.values.operands import (
    as_bare,
    as_type,
    comparable_dtype,
    copied,
    index_value,
    promoted,
    shape_error,
    show,
    to_array,
)
from einloom._tensor.values.positions import gather

_MOST_COMPARED = 64  # elements of a table; up to here, vectors of comparisons beat a search


@explains_keywords
def searchsorted(x1: Operand, x2: Operand, side: str = "left", sorter: Operand = None) -> Tensor:
    """Where each of `x2` would go in the ascending vector `x1`: before its equals, or with "right" after them."""
    if side not in ("left", "right"):
        raise argument_error(f'searchsorted: side must be "left" or "right", not {side!r}')
    table, wanted = _in_one_dtype(x1, x2)
    if table.rank != 1:
        raise shape_error(f"searchsorted: {show(table, 'x1')} must have one axis; search many tables with el.vmap")
    table = shapes.rename(table, None)
    if sorter is not None:
        order = shapes.rename(index_value("searchsorted", sorter), None)
        if order.shape != table.shape:
            raise shape_error(f"searchsorted: {show(order, 'sorter')} must have the shape of {show(table, 'x1')}")
        table = gather("searchsorted", table, order, 0)
    if largest_size(table.shape) <= _MOST_COMPARED:
        passed = ew.cast(_is_passed(*_all_pairs(table, wanted), side), dtypes.INT32)
        return Tensor(shapes.rename(ew.cast(reductions.reduce_sum(passed, [0]), INT64), wanted.names))
    return Tensor(ew.minimum(_search(_never_empty(table), wanted, side), table.shape[0]))


@explains_keywords
def isin(x1: Operand, x2: Operand, *, invert: bool = False) -> Tensor:
    """Whether each of `x1` equals any of `x2`."""
    wanted, members = _in_one_dtype(x1, x2)
    count = product(members.shape)
    members = shapes.reshape(members, (count,))
    if upper_bound(count) <= _MOST_COMPARED:
        found = shapes.rename(reductions.reduce("max", ew.equal(*_all_pairs(members, wanted)), [0]), wanted.names)
    else:
        table = _never_empty(sort(Tensor(members))._value)
        places = _search(table, wanted, "left")
        nearest = emit_one(Gather(0), table, ew.minimum(places, table.shape[0] - 1))
        found = ew.bitwise_and(ew.equal(nearest, wanted), ew.less(places, count))
    return Tensor(ew.invert(found) if invert else found)


def _in_one_dtype(x1: Operand, x2: Operand) -> list[Value]:
    """Integers meet floats in float64, since promotion would round neighbouring ones to the same number."""
    tensors = [_listed_beside(x1, x2), _listed_beside(x2, x1)]
    has_integers = any(x.dtype in INTEGERS and x._exact is None for x in tensors)
    if has_integers and any(x.dtype in FLOATS for x in tensors):
        return [ew.stop_gradient(as_type(x, FLOAT64)) for x in tensors]
    if has_integers:
        dtype = comparable_dtype(tensors)
        return [as_type(x, dtype) for x in tensors]
    return list(map(ew.stop_gradient, promoted(tensors)))


def _listed_beside(x: Operand, other: Operand) -> BareTensor:
    """A list of Python integers is int64, which has no dtype in common with uint64."""
    tensor = as_bare(x)
    if isinstance(x, list | tuple) and tensor.dtype == INT64 and getattr(other, "dtype", None) == UINT64:
        return BareTensor(copied(to_array(x, UINT64)))
    return tensor


def _all_pairs(table: Value, wanted: Value) -> tuple[Value, Value]:
    shape = (*table.shape, *wanted.shape)
    return shapes.broadcast(table, shape, [0]), shapes.broadcast(wanted, shape, range(1, len(shape)))


def _never_empty(table: Value) -> Value:
    """A slice of a dynamic axis may turn out empty. It gets one more element, which keeps it sorted."""
    if lower_bound(table.shape[0]) > 0:
        return table
    last = float("nan") if table.dtype in FLOATS else dtypes.extreme(table.dtype, highest=True)
    return shapes.concat([table, shapes.full(last, shapes.with_extent(table.type, 0, 1))], 0)


def _search(table: Value, wanted: Value, side: str) -> Value:
    """The answer is at most a span above `low`. The spans halve whatever the data, so nothing branches."""
    length = table.shape[0]
    spans = [ceil_div(length, 1 << step) for step in range((upper_bound(length) - 1).bit_length() + 1)]
    low = shapes.full(0, wanted.type, INT64)
    for span, next_span in pairwise(spans):
        half = span - next_span
        middle = ew.add(low, half)
        passed = _is_passed(emit_one(Gather(0), table, middle), wanted, side)
        # The old `low` is worked out again, so that only `middle` is stored between kernels.
        low = ew.select(passed, middle, ew.subtract(middle, half))
    return ew.add(low, ew.cast(_is_passed(emit_one(Gather(0), table, low), wanted, side), INT64))


def _is_passed(element: Value, wanted: Value, side: str) -> Value:
    """Whether `wanted` goes after `element`. NaN is larger than any number, as `sort` has it."""
    in_order = (ew.less if side == "left" else ew.less_equal)(element, wanted)
    if element.dtype not in FLOATS:
        return in_order
    by_nan = ew.not_equal(wanted, wanted)
    if side == "left":
        by_nan = ew.bitwise_and(by_nan, ew.equal(element, element))
    return ew.bitwise_or(in_order, by_nan)
