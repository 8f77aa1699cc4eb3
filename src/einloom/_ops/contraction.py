"""The one primitive behind `@`, `contract`, `einsum` and `dot_general`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from einloom._forking import delaying_fork
from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent, product, static_shape, upper_bound
from einloom._ir.primitive import Labels, Linear, Operands, Piece, Primitive, Tangents
from einloom._ir.types import TensorType, distinct_names
from einloom._ir.value import Value
from einloom._ops.bilinear import as_factor, product_rule
from einloom._ops.block_rounding import RUN, rounded_array, rounded_rows
from einloom._ops.elementwise import as_cotangent
from einloom._ops.rules import addition, known, present, require
from einloom._ops.shapes import permute, reshape
from einloom._records import record
from einloom._storage import dtypes
from einloom._storage.dtypes import BFLOAT16, FLOAT32, Array, DType

Precision: TypeAlias = Literal["bfloat16", "int8"] | None


def of_derivatives(precision: Precision) -> Precision:
    return None if precision == "int8" else precision


@record
class Contract(Primitive):
    """An einsum of two operands, with a letter per axis.

    Every letter stands in at least two of `left`, `right` and `result`, so each transpose is again a contraction.
    An operand may be a narrower float than `dtype`: widening it is then part of the product.

    At the `precision` "bfloat16" both operands are rounded first, and so are those of its derivatives. "int8" is for a
    quantised `right`: `left` is rounded in runs along its summed axes, and derivatives pass through unrounded.
    """

    name = "contract"
    left: str
    right: str
    result: str
    dtype: DType = field(repr=False)
    precision: Precision = None

    def groups(self) -> tuple[str, str, str, str]:
        """The letters of the batch axes, the left's own, the right's own (each in result order) and the summed."""
        batch = "".join(c for c in self.result if c in self.left and c in self.right)
        rows = "".join(c for c in self.result if c not in self.right)
        columns = "".join(c for c in self.result if c not in self.left)
        return batch, rows, columns, "".join(c for c in self.left if c not in self.result)

    @property
    def derivative_precision(self) -> Precision:
        return of_derivatives(self.precision)

    def granules(self, a: TensorType) -> dict[int, int]:
        """For axes of `left`, how many neighbours must stay together for runs to be rounded as they are."""
        granules, inner = {}, 1
        for axis in reversed([self.left.index(c) for c in self.groups()[3]] if self.precision == "int8" else []):
            granules[axis] = RUN // math.gcd(RUN, inner)
            inner *= upper_bound(a.shape[axis])
        return granules

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        extents = dict(zip(self.left, a.shape)) | dict(zip(self.right, b.shape))
        letters = self.left + self.right + self.result
        require(
            (tuple(map(extents.get, self.left)), tuple(map(extents.get, self.right))) == (a.shape, b.shape)
            and all(letters.count(c) >= 2 for c in letters)
            and all(x.dtype == self.dtype or dtypes.widens(x.dtype, self.dtype) for x in (a, b))
            and (self.precision != "int8" or in_whole_runs([extents[c] for c in self.groups()[3]])),
            self,
            a,
            b,
        )
        names = dict(zip(self.right, b.names or ())) | dict(zip(self.left, a.names or ()))
        shape = tuple(extents[c] for c in self.result)
        return TensorType(self.dtype, shape, distinct_names(map(names.get, self.result)))

    def reference(self, a: Array, b: Array) -> Any:
        batch, rows, columns, summed = self.groups()
        extents = dict(zip(self.left + self.right, a.shape + b.shape))

        def matrices(x: Array, letters: str, *groups: str) -> Array:
            x = dtypes.convert(x, BFLOAT16) if self.precision == "bfloat16" else x
            ordered = x.transpose([letters.index(c) for c in "".join(groups)])
            wide = ordered.astype(dtypes.arithmetic(self.dtype), copy=False)
            return wide.reshape([math.prod(extents[c] for c in group) for group in groups])

        left, right = matrices(a, self.left, batch, rows, summed), matrices(b, self.right, batch, summed, columns)
        left = rounded_array(left) if self.precision == "int8" else left
        with delaying_fork():  # OpenBLAS stops its threads for a fork, and hangs if they are at work
            sums = np.matmul(left, right)
        natural = batch + rows + columns
        shaped = sums.astype(self.dtype, copy=False).reshape([extents[c] for c in natural])
        return shaped.transpose([natural.index(c) for c in self.result])

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return product_rule(self, operands, tangents, replace(self, precision=self.derivative_precision))

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        (a, b), cotangent = operands, present(cotangents[0])
        if isinstance(a, Linear):
            of_a = contract(cotangent, self.result, known(b), self.right, self.left, None, self.derivative_precision)
            return [as_cotangent(of_a, a.dtype), None]
        of_b = contract(cotangent, self.result, a, self.left, self.right, None, self.derivative_precision)
        return [None, as_cotangent(of_b, b.dtype)]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        left, right = ["*" + letters if has else letters for has, letters in zip(mapped, (self.left, self.right))]
        return [contract(operands[0], left, operands[1], right, "*" + self.result, self.dtype, self.precision)]

    def labels(self, a: TensorType, b: TensorType) -> Labels:
        whole = {self.left[axis] for axis, granule in self.granules(a).items() if upper_bound(a.shape[axis]) % granule}
        operands = [[None if c in whole else c for c in letters] for letters in (self.left, self.right)]
        return Labels(operands, [tuple(self.result)], addition(self.dtype))

    def shard(self, operands: Sequence[Value], piece: Piece) -> Sequence[Value]:
        return emit(replace(self, dtype=piece.results[0].dtype), *operands)

    def with_rounding_apart(self, a: Value, b: Value) -> Value:
        """An "int8" contraction as one in floats, of an operand that other operations have rounded."""
        summed = self.groups()[3]
        kept = "".join(c for c in self.left if c not in summed)
        ordered = permute(a, [self.left.index(c) for c in kept + summed])
        rows = reshape(ordered, (*ordered.shape[: len(kept)], product(ordered.shape[len(kept) :])))
        return emit_one(
            replace(self, left=kept + summed, precision=None), reshape(rounded_rows(rows), ordered.shape), b
        )


def in_whole_runs(depth: Sequence[Extent]) -> bool:
    extents = static_shape(tuple(depth))
    return extents is not None and math.prod(extents) % RUN == 0


def contract(
    a: Value,
    left: Sequence[Hashable],
    b: Value,
    right: Sequence[Hashable],
    result: Sequence[Hashable],
    dtype: DType | None = None,
    precision: Precision = None,
) -> Value:
    """Contract two values whose axes carry any hashable labels. Only a float32 contraction has a `precision`."""
    letters = {label: chr(ord("a") + i) for i, label in enumerate(dict.fromkeys([*left, *right]))}
    dtype = dtypes.promote(a.dtype, b.dtype) if dtype is None else dtype
    a, b = as_factor(a, dtype), as_factor(b, dtype)
    spelled = ["".join(letters[label] for label in labels) for labels in (left, right, result)]
    return emit_one(Contract(spelled[0], spelled[1], spelled[2], dtype, precision if dtype == FLOAT32 else None), a, b)


def contract_as_typed(
    a: Value,
    left: Sequence[Hashable],
    b: Value,
    right: Sequence[Hashable],
    result: Sequence[Hashable],
    precision: Precision = None,
) -> Value:
    """What a user's contraction means: one that sums along just the blocks of a quantised operand is in "int8"."""
    for x, own, weight, labels in ((a, left, b, right), (b, right, a, left)):
        summed = [axis for axis, label in enumerate(labels) if label not in result]
        if (blocked := blocked_axes(weight, summed)) is not None:
            depth = [labels[axis] for axis in blocked]
            order = [axis for axis, label in enumerate(own) if label not in depth] + [own.index(c) for c in depth]
            return contract(permute(x, order), [own[axis] for axis in order], weight, labels, result, None, "int8")
    return contract(a, left, b, right, result, None, precision)


def blocked_axes(weight: Value, summed: Sequence[int]) -> tuple[int, ...] | None:
    """The summed axes of more than one element, in the order of the weight's blocks, if those run along just them."""
    encoding, long = weight.type._encoding, {axis for axis in summed if weight.shape[axis] != 1}
    if encoding is None or long != set(encoding.axes):
        return None
    return encoding.axes if in_whole_runs([weight.shape[axis] for axis in long]) else None
