"""A product in which each row has its own choice of matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einloom._ir.builder import emit_one
from einloom._ir.primitive import Composite, Labels
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.contraction import contract
from einloom._ops.indexing import Gather
from einloom._ops.rules import require
from einloom._ops.shapes import broadcast, rename
from einloom._storage.dtypes import FLOAT32, FLOAT64, INT64, widens


@dataclass(frozen=True)
class GroupedContract(Composite):
    """`rows[m, k]` times `matrices[groups[m], k, n]`. A row whose group is negative gives zeros.

    It is quickest when the rows of a group are neighbours. The matrices may be of a narrower float.
    """

    name = "grouped_contract"

    def infer(self, rows: TensorType, matrices: TensorType, groups: TensorType) -> TensorType:
        (m, k), (_, depth, n) = rows.shape, matrices.shape
        dtypes_fit = rows.dtype in (FLOAT32, FLOAT64) and groups.dtype == INT64
        dtypes_fit &= matrices.dtype == rows.dtype or widens(matrices.dtype, rows.dtype)
        require(dtypes_fit and k == depth and groups.shape == (m,), self, rows, matrices, groups)
        return TensorType(rows.dtype, (m, n))

    def labels(self, *_: TensorType) -> Labels:
        return Labels([["m", "k"], [None, "k", "n"], ["m"]], [["m", "n"]])

    def decompose(self, *operands: Value) -> Sequence[Value]:
        """Multiplies by every matrix, which suits a library's kernels while the matrices are few and small."""
        rows, matrices, groups = (rename(operand, None) for operand in operands)
        by_every_matrix = contract(rows, "mk", matrices, "gkn", "gmn", rows.dtype)
        own = broadcast(groups, by_every_matrix.shape[1:], [0])
        chosen = emit_one(Gather(0), by_every_matrix, ew.maximum(own, 0))
        return [ew.select(ew.less(own, 0), 0, chosen)]
