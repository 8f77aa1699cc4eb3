"""Products in which each row has its own choice of matrix, as experts and per-request adapters need.

`groups` has an axis for each axis along which there are rows. A row whose group names no matrix takes no part, so a
shard that holds some of the matrices only has to shift the groups.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import field, replace

import numpy as np

from einloom._forking import delaying_fork
from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent, largest_size, lower_bound, product
from einloom._ir.primitive import Composite, Labels, Linear, Operands, Piece, Tangents
from einloom._ir.types import TensorType, distinct_names
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.bilinear import as_factor, product_rule
from einloom._ops.block_rounding import RUN, rounded_array, rounded_rows
from einloom._ops.contraction import Precision, contract, in_whole_runs, of_derivatives
from einloom._ops.indexing import Gather
from einloom._ops.rules import known, other_axes, present, require
from einloom._ops.shapes import broadcast, full, inverse, iota, map_all, permute, reshape
from einloom._records import record
from einloom._storage import dtypes
from einloom._storage.dtypes import BFLOAT16, FLOAT32, FLOATS, INT64, Array, DType

_GROUP = "group"


@record
class GroupedContract(Composite):
    """`rows[*r, *k]` times `matrices[groups[*r]]`, whose axes `summed` are `k`. The result is `[*r, *its others]`.

    `dtype` and `precision` are as for `Contract`. With `one_chain` a kernel adds each result's terms one after another,
    so zeros that pad the depth change no bit. That suits small matrices whose rows lie together already.
    """

    name = "grouped_contract"
    summed: tuple[int, ...]
    dtype: DType = field(repr=False)
    precision: Precision = None
    one_chain: bool = field(default=False, repr=False)

    def output_axes(self, rank: int) -> tuple[int, ...]:
        """Of the matrices."""
        return other_axes(rank, (0, *self.summed))

    def granules(self, rows: TensorType) -> dict[int, int]:
        """How many neighbours must stay together for runs to be rounded as they are. Later axes are never cut."""
        if self.precision != "int8":
            return {}
        first = len(rows.shape) - len(self.summed)
        return {first: RUN // math.gcd(RUN, largest_size(rows.shape[first + 1 :]))}

    def infer(self, rows: TensorType, matrices: TensorType, groups: TensorType) -> TensorType:
        depth, outputs = tuple(matrices.shape[axis] for axis in self.summed), self.output_axes(len(matrices.shape))
        fits = rows.shape == groups.shape + depth and (self.precision != "int8" or in_whole_runs(depth))
        require(fits and _dtypes_fit(self.dtype, rows, matrices, groups), self, rows, matrices, groups)
        names = [*_names(groups), *[_names(matrices)[axis] for axis in outputs]]
        shape = (*groups.shape, *[matrices.shape[axis] for axis in outputs])
        return TensorType(self.dtype, shape, distinct_names(names))

    def reference(self, rows: Array, matrices: Array, groups: Array) -> Array:
        outputs = self.output_axes(matrices.ndim)
        columns, depth = [matrices.shape[axis] for axis in outputs], math.prod(rows.shape[groups.ndim :])
        left = _multiplied_as(rows, self.dtype, self.precision).reshape(groups.size, depth)
        left = rounded_array(left) if self.precision == "int8" else left
        sums = np.zeros((groups.size, math.prod(columns)), left.dtype)
        for group, own in _members(groups, len(matrices)):
            matrix = matrices[group].transpose([axis - 1 for axis in (*self.summed, *outputs)])
            right = _multiplied_as(matrix, self.dtype, self.precision).reshape(depth, sums.shape[1])
            with delaying_fork():
                sums[own] = left[own] @ right
        return sums.astype(self.dtype, copy=False).reshape((*groups.shape, *columns))

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return product_rule(self, operands, tangents, replace(self, precision=of_derivatives(self.precision)))

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        (rows, matrices, _), groups, cotangent = operands, known(operands[2]), present(cotangents[0])
        outputs, precision = self.output_axes(len(matrices.shape)), of_derivatives(self.precision)
        if isinstance(rows, Linear):
            of_rows = grouped_product(cotangent, known(matrices), groups, outputs, precision)
            order = [groups.rank + sorted(self.summed).index(axis) for axis in self.summed]
            return [ew.as_cotangent(permute(of_rows, [*range(groups.rank), *order]), rows.dtype), None, None]
        # In the matrices' own order where possible, which spares a transposing copy.
        if 1 in self.summed:
            factors, axes = (rows, cotangent), (0, *self.summed, *outputs)
        else:
            factors, axes = (cotangent, rows), (0, *outputs, *self.summed)
        of_matrices = _grouped_outer(*factors, groups, matrices.shape[0], precision)
        return [None, ew.as_cotangent(permute(of_matrices, inverse(axes)), matrices.dtype), None]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        rows, matrices, groups = operands
        rows, groups = map_all([rows, groups], [mapped[0], mapped[2]], size)
        if mapped[1]:
            count = matrices.shape[1]
            matrices, groups = reshape(matrices, (size * count, *matrices.shape[2:])), _apart(groups, count)
        return emit(self, rows, matrices, groups)

    def labels(self, rows: TensorType, matrices: TensorType, groups: TensorType) -> Labels:
        whole = self.summed[1:] if self.precision == "int8" else ()
        of_matrices = [_GROUP, *[None if axis in whole else axis for axis in range(1, len(matrices.shape))]]
        of_groups = _row_labels(groups)
        of_rows = [*of_groups, *[of_matrices[axis] for axis in self.summed]]
        return Labels([of_rows, of_matrices, of_groups], [[*of_groups, *self.output_axes(len(matrices.shape))]])

    def shard(self, operands: Sequence[Value], piece: Piece) -> Sequence[Value]:
        rows, matrices, groups = operands
        return emit(replace(self, dtype=piece.results[0].dtype), rows, matrices, _within(groups, piece))

    def with_rounding_apart(self, rows: Value, matrices: Value, groups: Value) -> Value:
        """An "int8" product as one in floats, of rows that other operations have rounded."""
        flat = reshape(rows, (*groups.shape, product(rows.shape[groups.rank :])))
        return emit_one(replace(self, precision=None), reshape(rounded_rows(flat), rows.shape), matrices, groups)

    def decompose(self, rows: Value, matrices: Value, groups: Value) -> Sequence[Value]:
        """For a library's kernels. Few rows gather their matrices, and more are multiplied by every one."""
        if self.precision == "int8":
            return [self.with_rounding_apart(rows, matrices, groups)]
        result, count = self.infer(rows.type, matrices.type, groups.type), matrices.shape[0]
        if count == 0:
            return [full(0, result)]
        ordered = permute(matrices, (0, *self.summed, *self.output_axes(matrices.rank)))
        m, k, n = map(product, (groups.shape, rows.shape[groups.rank :], result.shape[groups.rank :]))
        left, right, own = reshape(rows, (m, k)), reshape(ordered, (count, k, n)), reshape(groups, (m,))
        named = _names_a_matrix(own, count)
        own = ew.select(named, own, 0)
        if largest_size((m,)) < lower_bound(count):
            gathered = emit_one(Gather(0), right, broadcast(own, (m, k, n), [0]))
            sums = contract(left, "mk", gathered, "mkn", "mn", self.dtype, self.precision)
        else:
            by_every_matrix = contract(left, "mk", right, "gkn", "gmn", self.dtype, self.precision)
            sums = emit_one(Gather(0), by_every_matrix, broadcast(own, (m, n), [0]))
        return [reshape(ew.select(broadcast(named, (m, n), [0]), sums, 0), result.shape, result.names)]


@record
class GroupedOuter(Composite):
    """For each of `count` groups, the sum over its rows of `left[*r, *a]` times `right[*r, *b]`: `[count, *a, *b]`."""

    name = "grouped_outer"
    count: Extent
    dtype: DType = field(repr=False)
    precision: Precision = None

    def infer(self, left: TensorType, right: TensorType, groups: TensorType) -> TensorType:
        rank = len(groups.shape)
        fits = left.shape[:rank] == right.shape[:rank] == groups.shape
        require(fits and _dtypes_fit(self.dtype, left, right, groups), self, left, right, groups)
        return TensorType(self.dtype, (self.count, *left.shape[rank:], *right.shape[rank:]))

    def reference(self, left: Array, right: Array, groups: Array) -> Array:
        assert isinstance(self.count, int)
        a, b = [
            _multiplied_as(x, self.dtype, self.precision).reshape(groups.size, math.prod(x.shape[groups.ndim :]))
            for x in (left, right)
        ]
        sums = np.zeros((self.count, a.shape[1], b.shape[1]), self.dtype)
        for group, own in _members(groups, self.count):
            with delaying_fork():
                sums[group] = a[own].T @ b[own]
        return sums.reshape((self.count, *left.shape[groups.ndim :], *right.shape[groups.ndim :]))

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return product_rule(self, operands, tangents)

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        (left, right, _), groups, cotangent = operands, known(operands[2]), present(cotangents[0])
        first_of_right = 1 + len(left.shape) - groups.rank
        if isinstance(left, Linear):
            summed = range(first_of_right, cotangent.rank)
            of_left = grouped_product(known(right), cotangent, groups, summed, self.precision)
            return [ew.as_cotangent(of_left, left.dtype), None, None]
        of_right = grouped_product(left, cotangent, groups, range(1, first_of_right), self.precision)
        return [None, ew.as_cotangent(of_right, right.dtype), None]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        left, right, groups = map_all(operands, mapped, size)
        sums = emit_one(replace(self, count=size * self.count), left, right, _apart(groups, self.count))
        return [reshape(sums, (size, self.count, *sums.shape[1:]))]

    def labels(self, left: TensorType, right: TensorType, groups: TensorType) -> Labels:
        of_groups = _row_labels(groups)
        a, b = [[(side, axis) for axis in range(len(of_groups), len(x.shape))] for side, x in enumerate((left, right))]
        return Labels([[*of_groups, *a], [*of_groups, *b], of_groups], [[_GROUP, *a, *b]])

    def shard(self, operands: Sequence[Value], piece: Piece) -> Sequence[Value]:
        (left, right, groups), (result,) = operands, piece.results
        return emit(replace(self, count=result.shape[0], dtype=result.dtype), left, right, _within(groups, piece))

    def decompose(self, left: Value, right: Value, groups: Value) -> Sequence[Value]:
        """Both sides are masked, or an infinity in one group's rows would make NaN in the others."""
        m = product(groups.shape)
        own = broadcast(reshape(groups, (m,)), (self.count, m), [1])
        belongs = ew.equal(own, iota(own.shape, 0))

        def masked(x: Value) -> Value:
            shape = (self.count, m, product(x.shape[groups.rank :]))
            return ew.select(broadcast(belongs, shape, [0, 1]), broadcast(reshape(x, shape[1:]), shape, [1, 2]), 0)

        sums = contract(masked(left), "gma", masked(right), "gmb", "gab", self.dtype, self.precision)
        return [reshape(sums, self.infer(left.type, right.type, groups.type).shape)]


def grouped_product(
    rows: Value, matrices: Value, groups: Value, summed: Sequence[int], precision: Precision = None
) -> Value:
    """Only a float32 product has a `precision`."""
    dtype = dtypes.promote(rows.dtype, matrices.dtype)
    factors = as_factor(rows, dtype), as_factor(matrices, dtype)
    return emit_one(GroupedContract(tuple(summed), dtype, precision if dtype == FLOAT32 else None), *factors, groups)


def _grouped_outer(left: Value, right: Value, groups: Value, count: Extent, precision: Precision) -> Value:
    dtype = dtypes.promote(left.dtype, right.dtype)
    factors = as_factor(left, dtype), as_factor(right, dtype)
    return emit_one(GroupedOuter(count, dtype, precision if dtype == FLOAT32 else None), *factors, groups)


def _dtypes_fit(dtype: DType, a: TensorType, b: TensorType, groups: TensorType) -> bool:
    factors_fit = all(x.dtype == dtype or dtypes.widens(x.dtype, dtype) for x in (a, b))
    return dtype in FLOATS and factors_fit and groups.dtype == INT64


def _names(type_: TensorType) -> Sequence[str | None]:
    return type_.names or [None] * len(type_.shape)


def _multiplied_as(x: Array, dtype: DType, precision: Precision) -> Array:
    rounded = dtypes.convert(x, BFLOAT16) if precision == "bfloat16" else x
    return rounded.astype(dtypes.arithmetic(dtype), copy=False)


def _members(groups: Array, count: int) -> list[tuple[int, Array]]:
    """Each group that has rows, with their numbers."""
    flat = groups.reshape(-1)
    return [(group, np.flatnonzero(flat == group)) for group in np.unique(flat) if 0 <= group < count]


def _names_a_matrix(groups: Value, count: Extent) -> Value:
    return ew.bitwise_and(ew.less_equal(0, groups), ew.less(groups, count))


def _apart(groups: Value, count: Extent) -> Value:
    """Gives each position along the first axis `count` groups of its own."""
    firsts = ew.multiply(iota(groups.shape, 0), count)
    return ew.select(_names_a_matrix(groups, count), ew.add(groups, firsts), -1)


def _row_labels(groups: TensorType) -> list[Hashable]:
    return [("row", axis) for axis in range(len(groups.shape))]


def _within(groups: Value, piece: Piece) -> Value:
    return ew.subtract(groups, piece.start) if piece.label == _GROUP and piece.start else groups
