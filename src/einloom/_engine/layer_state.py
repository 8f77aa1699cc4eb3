"""What a layer keeps between steps. Each layer declares its own, and the engine allocates what they declare."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import einloom as el
from einloom import Tensor
from einloom._ir.builder import emit_one
from einloom._ir.types import TensorType
from einloom._ops.paged import PAGE, PagedAttention, PagedOperands, WritePages
from einloom._storage.dtypes import as_dtype

AXES_OF_BATCH = (("seq",), ("seq",), ("seq",), ("seq",), ("sequence", "column"), ("row",))


class StepBatch(NamedTuple):
    """The tokens of one step, laid end to end along "seq". All are int64."""

    ids: Tensor
    positions: Tensor
    owners: Tensor  # each token's row of `tables`
    adapters: Tensor  # each token's place among the stacked adapters, or -1
    tables: Tensor  # [sequence, column]: each sequence's pages
    rows: Tensor  # [row]: the tokens that want logits


@dataclass(frozen=True)
class PagedState:
    """The keys and values of every token, in pages."""

    kv_heads: int
    dim: int
    dtype: str

    @property
    def page_bytes(self) -> int:
        return 2 * self.kv_heads * self.dim * PAGE * as_dtype(self.dtype).itemsize

    def types(self, pages: int) -> tuple[TensorType, TensorType]:
        """Of a `LayerPages`."""
        outer = {"page": pages, "kv_heads": self.kv_heads}
        keys, values = {**outer, "dim": self.dim, "slot": PAGE}, {**outer, "slot": PAGE, "dim": self.dim}
        return el.spec(self.dtype, **keys), el.spec(self.dtype, **values)


class LayerPages(NamedTuple):
    keys: Tensor
    values: Tensor

    def written(self, keys: Tensor, values: Tensor, batch: StepBatch) -> LayerPages:
        """With the batch's entries, each [seq, kv_heads, dim]. This happens in place when the pages are donated."""
        columns = batch.tables.sizes["column"]
        entries = batch.tables.merge_axes(("sequence", "column"), "entry")
        pages = el.take(entries, batch.owners * columns + batch.positions // PAGE, "entry")

        def write(store: Tensor, new: Tensor, transposed: bool) -> Tensor:
            operands = store, pages, batch.positions % PAGE, new.transpose("seq", "kv_heads", "dim").astype(store.dtype)
            return Tensor(emit_one(WritePages(transposed), *(operand._value for operand in operands)))

        return LayerPages(write(self.keys, keys, transposed=True), write(self.values, values, transposed=False))

    def attend(self, q: Tensor, batch: StepBatch, scale: float) -> Tensor:
        """Causal attention of `q[seq, kv_heads, group, dim]`, whose own keys have been written."""
        q = q.transpose("seq", "kv_heads", "group", "dim")
        operands = PagedOperands(q, self.keys, self.values, batch.tables, batch.owners, limits=batch.positions + 1)
        return Tensor(emit_one(PagedAttention(scale), *(operand._value for operand in operands)))
