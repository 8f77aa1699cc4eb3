"""A contraction as a batch of matrix products, with as few copies as its operands' strides allow.

Axes go by their letters. For `bsd,hde->bshe`, the depth is `d`, the rows are `b` and `s` taken as one axis, and the
columns are `e`. The weight's `h` and `e` lie too far apart to be one axis, so `h` becomes a batch axis.

A convolution's windows have rows and a depth that no one stride walks, and a copy would be many times the input's size.
The CPU reads such an operand where it lies, as a `NestedProduct`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import NamedTuple

from einloom._compiler.lowering.access import Access, Buffer, fresh, mergeable_runs, merged
from einloom._compiler.lowering.blocks import in_whole_blocks
from einloom._compiler.lowering.kernels import FEW_SUMS
from einloom._compiler.lowering.matmul import plan_matmul
from einloom._compiler.lowering.nodes import IntegerProduct, Product, RegionWriter
from einloom._ir.extents import Extent, largest_size, lower_bound, product, upper_bound
from einloom._ops.contraction import Contract
from einloom._ops.elementwise import multiply
from einloom._ops.reducing import Reduce
from einloom._records import record
from einloom._storage.dtypes import FLOAT32

_NARROW = 4  # a product with no more columns than this wastes most of each vector
_ENOUGH_ROWS = 32  # to repay packing the other operand
_ENOUGH_ROWS_FOR_BLAS = 2


@record
class NestedProduct(Product):
    """Its left operand is `[*batch, *rows, *depth]`."""

    depth_axes: int = 1


class _Side(NamedTuple):
    access: Access
    letters: str  # of its axes; once it has one depth, of all but that
    own: str  # the letters that only it shares with the result: the rows, or the columns


def add_contraction(writer: RegionWriter, primitive: Contract, a: Access, b: Access, for_blas: bool) -> Access:
    """A BLAS library takes products of any shape well, so `for_blas` they keep their result's order instead."""
    batch, rows, columns, summed = primitive.groups()
    result = primitive.result
    extents = dict(zip(primitive.left + primitive.right, a.shape + b.shape))
    left, right = _Side(a, primitive.left, rows), _Side(b, primitive.right, columns)
    if not (for_blas or a.blocks or b.blocks):
        for nested, other in ((left, right), (right, left)):
            if _is_worth_nesting(nested, other, summed):
                has_columns = any(extents[letter] != 1 for letter in other.own)
                return (_add_nested if has_columns else _add_dots)(writer, primitive, nested, other)
    # Only the right operand can be read in blocks.
    if not b.blocks and (a.blocks or _better_swapped(left, right, result, extents, for_blas)):
        left, right = right, left
    is_small = not (for_blas or right.access.blocks) and _weighs_rows(left, right)  # so it is stored in any order
    left, right = _with_one_depth(writer, left, batch, summed), _with_one_depth(writer, right, batch, summed)
    if in_integers := primitive.precision == "int8":
        assert b.blocks is not None
        left = left._replace(access=writer.rounded(left.access, b.blocks.format))

    # Axes that do not fold into the rows or the columns become batch axes along which the other side broadcasts.
    down, across = _foldable(left), _foldable(right)
    down = _rows_in_result_order(down, across, result, extents, for_blas)
    outer = "".join(letter for letter in result if letter not in down + across and extents[letter] != 1)
    reads = _broadcast_together(_as_matrices(left, outer, down), _transposed(_as_matrices(right, outer, across)))

    order = result if is_small else _stored_order(outer + down + across, result, extents)
    runs = tuple(tuple(map(order.index, letters)) for letters in (*outer, down, across))
    written = fresh(primitive.dtype, tuple(extents[letter] for letter in order))
    if in_integers:
        writer.add_as_it_is(IntegerProduct(runs), reads, written)
    elif primitive.dtype == FLOAT32 and in_whole_blocks(reads[1], along=len(runs) - 1):
        writer.add_as_it_is(Product(runs), [writer.dequantised(reads[0]), reads[1]], written)
    else:
        writer.add(Product(runs), reads, written)
    return _reordered(written, order, result)


def _by_stride(side: _Side, letters: str) -> str:
    """From the outermost in memory to the innermost."""
    strides = dict(zip(side.letters, side.access.strides))
    return "".join(sorted(letters, key=lambda letter: -abs(upper_bound(strides[letter]))))


def _runs_of(side: _Side, letters: str) -> list[list[int]]:
    return mergeable_runs(side.access.shape, [side.access.strides], map(side.letters.index, letters))


def _is_worth_nesting(side: _Side, other: _Side, summed: str) -> bool:
    """Whether it would otherwise be copied into more than its own memory, or multiplied a few rows at a time."""
    access = side.access

    def size(axes: Iterable[int]) -> int:
        return largest_size(tuple(access.shape[axis] for axis in axes))

    columns = largest_size(_reordered(other.access, other.letters, other.own).shape)
    if not isinstance(access.source, Buffer):
        return False
    varying = size(axis for axis, stride in enumerate(access.strides) if stride != 0)
    rows, depth = _runs_of(side, side.own), _runs_of(side, summed)
    if max(len(rows), len(depth)) > 1 and varying > upper_bound(access.source.size):
        return True
    is_cut_up = len(rows) > 1 and size(rows[-1]) < _ENOUGH_ROWS <= size(axis for run in rows for axis in run)
    return is_cut_up and len(depth) <= 1 and columns > _NARROW and len(_runs_of(other, other.own)) == 1


def _add_dots(writer: RegionWriter, primitive: Contract, left: _Side, right: _Side) -> Access:
    """With one column, a loop can run its vectors along the depth or the rows."""
    extents = dict(zip(left.letters + right.letters, left.access.shape + right.access.shape))
    letters, kept = primitive.result + _by_stride(left, primitive.groups()[3]), len(primitive.result)
    shape = tuple(extents[letter] for letter in letters)
    factors = [
        side.access.broadcast(shape, map(letters.index, side.letters))._replace(dtype=primitive.dtype)
        for side in (left, right)
    ]
    products = writer.add(multiply, factors, fresh(primitive.dtype, shape))
    return writer.add(Reduce("sum", tuple(range(kept, len(shape)))), [products], fresh(primitive.dtype, shape[:kept]))


def _add_nested(writer: RegionWriter, primitive: Contract, left: _Side, right: _Side) -> Access:
    """The rows and the depth go in the order of the left's memory, and the right is arranged to match."""
    batch, *_, summed = primitive.groups()
    extents = dict(zip(left.letters + right.letters, left.access.shape + right.access.shape))
    down, deep = _by_stride(left, left.own), _by_stride(left, summed)
    row_runs, depth_runs = _runs_of(left, down) or [[]], _runs_of(left, deep) or [[]]
    nested = merged(left.access, [*[[left.letters.index(letter)] for letter in batch], *row_runs, *depth_runs])

    ordered = writer.stored(_reordered(right.access, right.letters, batch + deep + right.own), narrower=True)
    k, n = (product(extents[letter] for letter in letters) for letters in (deep, right.own))
    matrices = writer.reshaped(ordered, (*ordered.shape[: len(batch)], k, n))

    order = _stored_order("".join(c for c in batch + down + right.own if extents[c] != 1), primitive.result, extents)
    runs = tuple(tuple(order.index(c) for c in letters if extents[c] != 1) for letters in (*batch, down, right.own))
    written = fresh(primitive.dtype, tuple(extents[letter] for letter in order))
    writer.add(NestedProduct(runs, depth_axes=len(depth_runs)), [nested, matrices], written)
    return _reordered(written, order, primitive.result)


def fits_integer_product(primitive: Contract, weight: Access) -> bool:
    """Whether the weight is in blocks along the depth, and its columns are neighbouring outputs."""
    batch, _, columns, summed = primitive.groups()
    outer = batch + columns
    ordered = _reordered(weight, primitive.right, outer + summed)
    matrix = ordered.reshape((*ordered.shape[: len(outer)], product(ordered.shape[len(outer) :])))
    if matrix is None or matrix.blocks is None or not in_whole_blocks(matrix, along=len(outer)):
        return False
    across = _foldable(_Side(matrix, outer, columns))
    return not across or matrix.strides[outer.index(across[-1])] == matrix.blocks.depth


def _better_swapped(left: _Side, right: _Side, result: str, extents: Mapping[str, Extent], for_blas: bool) -> bool:
    """Vectors run along the columns: take the side that is wide enough, and else the one that the result ends in."""
    rows, columns = left.own, right.own
    m = largest_size(tuple(extents[letter] for letter in rows))
    n = largest_size(tuple(extents[letter] for letter in columns))
    if not for_blas and (min(m, n) <= _NARROW or _weighs_rows(left, right)):
        return m > n
    last = next(letter for letter in reversed(result) if letter in rows + columns and extents[letter] != 1)
    return last in rows


def _weighs_rows(left: _Side, right: _Side) -> bool:
    """Whether it makes a few weighted sums of one side's rows, as the gradient of a low-rank factor does."""
    sides = [_reordered(side.access, side.letters, side.own) for side in (left, right)]
    few, many = sorted(largest_size(side.shape) for side in sides)
    terms = largest_size(left.access.shape) // max(largest_size(sides[0].shape), 1)
    return _NARROW < few <= FEW_SUMS < min(many, terms) and all(side.strides[-1] == 1 for side in sides)


def _reordered(access: Access, letters: str, wanted: str) -> Access:
    return access.select([letters.index(letter) for letter in wanted])


def _with_one_depth(writer: RegionWriter, side: _Side, batch: str, summed: str) -> _Side:
    """As `[*batch, *own, depth]`, in memory."""
    outer = batch + side.own
    access = writer.stored(_reordered(side.access, side.letters, outer + summed), narrower=True)
    depth = product(access.shape[len(outer) :])
    return _Side(writer.reshaped(access, (*access.shape[: len(outer)], depth)), outer, side.own)


def _foldable(side: _Side) -> str:
    """The last of its own axes that one stride can walk together."""
    own_axes = range(len(side.letters) - len(side.own), len(side.letters))
    runs = mergeable_runs(side.access.shape, [side.access.strides], own_axes)
    return "".join(side.letters[axis] for axis in runs[-1]) if runs else ""


def _rows_in_result_order(down: str, across: str, result: str, extents: Mapping[str, Extent], for_blas: bool) -> str:
    """Folding rows from both sides of a batch axis would leave the result in another order, and so cost a copy.

    So only those after it are folded, if they are enough.
    """
    after_batch = "".join(takewhile(lambda letter: letter in down + across or extents[letter] == 1, reversed(result)))
    unbroken = "".join(letter for letter in down if letter in after_batch)
    fewest_rows = lower_bound(product(extents[letter] for letter in unbroken))
    enough = _ENOUGH_ROWS_FOR_BLAS if for_blas else _ENOUGH_ROWS
    return unbroken if down.endswith(unbroken) and fewest_rows >= enough else down


def _as_matrices(side: _Side, outer: str, folded: str) -> Access:
    """As `[*outer, folded, depth]`, with one element along each outer axis that it lacks."""

    def axes(letters: str) -> list[int]:
        return [side.letters.index(letter) for letter in letters if letter in side.letters]

    depth_axis = len(side.letters)
    return merged(side.access, [*map(axes, outer), axes(folded), [depth_axis]])


def _transposed(matrices: Access) -> Access:
    *outer, rows, columns = range(len(matrices.shape))
    return matrices.select([*outer, columns, rows])


def _broadcast_together(a: Access, b: Access) -> list[Access]:
    plan = plan_matmul(a.shape, b.shape, a.strides, b.strides)
    return [
        a.laid_out((*plan.batch, plan.m, plan.k), plan.left_strides + a.strides[-2:]),
        b.laid_out((*plan.batch, plan.k, plan.n), plan.right_strides + b.strides[-2:]),
    ]


def _stored_order(computed: str, result: str, extents: Mapping[str, Extent]) -> str:
    """The letters of the result in memory. `computed` lacks those of one element, which may stand anywhere."""
    if computed == "".join(letter for letter in result if extents[letter] != 1):
        return result
    return computed + "".join(letter for letter in result if letter not in computed)
