"""The one primitive behind `@`, `contract`, `einsum` and `dot_general`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from einloom._forking import delaying_fork
from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent
from einloom._ir.primitive import Labels, Linear, Operands, Piece, Primitive, Tangents
from einloom._ir.types import TensorType, distinct_names
from einloom._ir.value import Value
from einloom._ops.elementwise import as_cotangent, cast, total
from einloom._ops.rules import addition, known, present, require
from einloom._storage import dtypes
from einloom._storage.dtypes import BFLOAT16, FLOAT32, Array, DType


@dataclass(frozen=True)
class Contract(Primitive):
    """An einsum of two operands, with a letter per axis.

    Every letter stands in at least two of `left`, `right` and `result`, so each transpose is again a contraction.
    An operand may be a narrower float than `dtype`: widening it is then part of the product.
    If `rounded`, both are rounded to bfloat16 first, and so are those of its derivatives.
    """

    name = "contract"
    left: str
    right: str
    result: str
    dtype: DType = field(repr=False)
    rounded: bool = False

    def groups(self) -> tuple[str, str, str, str]:
        """The letters of the batch axes, the left's own, the right's own (each in result order) and the summed."""
        batch = "".join(c for c in self.result if c in self.left and c in self.right)
        rows = "".join(c for c in self.result if c not in self.right)
        columns = "".join(c for c in self.result if c not in self.left)
        return batch, rows, columns, "".join(c for c in self.left if c not in self.result)

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        extents = dict(zip(self.left, a.shape)) | dict(zip(self.right, b.shape))
        letters = self.left + self.right + self.result
        require(
            (tuple(map(extents.get, self.left)), tuple(map(extents.get, self.right))) == (a.shape, b.shape)
            and all(letters.count(c) >= 2 for c in letters)
            and all(x.dtype == self.dtype or dtypes.widens(x.dtype, self.dtype) for x in (a, b)),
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
            x = dtypes.convert(x, BFLOAT16) if self.rounded else x
            ordered = x.transpose([letters.index(c) for c in "".join(groups)])
            wide = ordered.astype(dtypes.arithmetic(self.dtype), copy=False)
            return wide.reshape([math.prod(extents[c] for c in group) for group in groups])

        left, right = matrices(a, self.left, batch, rows, summed), matrices(b, self.right, batch, summed, columns)
        with delaying_fork():  # OpenBLAS stops its threads for a fork, and hangs if they are at work
            product = np.matmul(left, right)
        natural = batch + rows + columns
        shaped = product.astype(self.dtype, copy=False).reshape([extents[c] for c in natural])
        return shaped.transpose([natural.index(c) for c in self.result])

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        (a, b), (da, db) = operands, tangents
        results = emit(self, a, b)
        # Transposing reverses this order, so a weight is last read before its own gradient can replace it.
        terms = None if db is None else emit_one(self, a, db), None if da is None else emit_one(self, da, b)
        return results, [total(terms)]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        (a, b), cotangent = operands, present(cotangents[0])
        if isinstance(a, Linear):
            of_a = contract(cotangent, self.result, known(b), self.right, self.left, None, self.rounded)
            return [as_cotangent(of_a, a.dtype), None]
        of_b = contract(cotangent, self.result, a, self.left, self.right, None, self.rounded)
        return [None, as_cotangent(of_b, b.dtype)]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        left, right = ["*" * has + letters for has, letters in zip(mapped, (self.left, self.right))]
        return [contract(operands[0], left, operands[1], right, "*" + self.result, self.dtype, self.rounded)]

    def labels(self, a: TensorType, b: TensorType) -> Labels:
        return Labels([tuple(self.left), tuple(self.right)], [tuple(self.result)], addition(self.dtype))

    def shard(self, operands: Sequence[Value], piece: Piece) -> Sequence[Value]:
        return emit(replace(self, dtype=piece.results[0].dtype), *operands)


def contract(
    a: Value,
    left: Sequence[Hashable],
    b: Value,
    right: Sequence[Hashable],
    result: Sequence[Hashable],
    dtype: DType | None = None,
    rounded: bool = False,
) -> Value:
    """Contract two values whose axes carry any hashable labels. Only a float32 contraction can be `rounded`."""
    letters = {label: chr(ord("a") + i) for i, label in enumerate(dict.fromkeys([*left, *right]))}
    dtype = dtypes.promote(a.dtype, b.dtype) if dtype is None else dtype
    a, b = [x if dtypes.widens(x.dtype, dtype) else cast(x, dtype) for x in (a, b)]
    spelled = ["".join(letters[label] for label in labels) for labels in (left, right, result)]
    return emit_one(Contract(spelled[0], spelled[1], spelled[2], dtype, rounded and dtype == FLOAT32), a, b)
