"""What a layer keeps between steps. Each layer declares its own, and the engine allocates what they declare."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import einloom as el
from einloom import Tensor
from einloom._engine.kinds import RecurrentSlots, pages_with
from einloom._engine.slots import LayerSlots
from einloom._ir.builder import emit_one
from einloom._ir.types import TensorType
from einloom._ops.paged import PAGE, PagedAttention, PagedOperands, WritePages
from einloom._records import record
from einloom._storage.dtypes import FLOAT32, as_dtype


class StepBatch(NamedTuple):
    """The tokens of one step, laid end to end along "seq". All are int64."""

    ids: Tensor
    positions: Tensor
    owners: Tensor  # each token's row of the tables
    adapters: Tensor  # each token's place among the stacked adapters, or -1
    rows: Tensor  # [row]: the tokens that want logits
    tables: dict[str, Tensor]  # [sequence, column]: each sequence's pages, for the axis of each kind of pages
    routes: tuple[Tensor, ...]  # the loads and the saves, if a layer is recurrent

    @property
    def loads(self) -> Tensor:
        """The slot that each token starts from, or FRESH, or GOES_ON."""
        return self.routes[0]

    @property
    def saves(self) -> Tensor:
        """The slot that receives the state after each token, or UNSAVED."""
        return self.routes[1]

    def table(self, window: int | None) -> Tensor:
        return self.tables[pages_with(window).axis]


class LayerPages(NamedTuple):
    """The `window` that its methods take is the one that was declared for it."""

    keys: Tensor
    values: Tensor

    def written(self, keys: Tensor, values: Tensor, batch: StepBatch, window: int | None = None) -> LayerPages:
        """With the batch's entries, each [seq, kv_heads, dim]. This happens in place when the pages are donated."""
        table = self._table(batch, window)
        entries = table.merge_axes(("sequence", "column"), "entry")
        pages = el.take(entries, batch.owners * table.sizes["column"] + batch.positions // PAGE, "entry")

        def write(store: Tensor, new: Tensor, transposed: bool) -> Tensor:
            operands = store, pages, batch.positions % PAGE, new.transpose("seq", "kv_heads", "dim").astype(store.dtype)
            return Tensor(emit_one(WritePages(transposed), *(operand._value for operand in operands)))

        return LayerPages(write(self.keys, keys, transposed=True), write(self.values, values, transposed=False))

    def attend(
        self,
        q: Tensor,
        batch: StepBatch,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of `q[seq, kv_heads, group, dim]`, whose own keys have been written."""
        q, table = q.transpose("seq", "kv_heads", "group", "dim"), self._table(batch, window)
        if sinks is not None:
            sinks = sinks.transpose("kv_heads", "group").astype(q.dtype)
        operands = PagedOperands(q, self.keys, self.values, table, batch.owners, batch.positions + 1, sinks).in_order()
        return Tensor(emit_one(PagedAttention(scale, window, softcap), *(operand._value for operand in operands)))

    def _table(self, batch: StepBatch, window: int | None) -> Tensor:
        assert pages_with(window).axis in self.keys.sizes, f"these pages were not declared with the window {window}"
        return batch.table(window)


@record
class PagedState:
    """The keys and values of every token, or of the last `window` tokens, in pages."""

    kv_heads: int
    dim: int
    dtype: str
    window: int | None = None

    @property
    def unit_bytes(self) -> int:
        """Of one page."""
        return 2 * self.kv_heads * self.dim * PAGE * as_dtype(self.dtype).itemsize

    def made(self, pages: int, make: Callable[[TensorType], Any]) -> LayerPages:
        outer = {pages_with(self.window).axis: pages, "kv_heads": self.kv_heads}
        keys, values = {**outer, "dim": self.dim, "offset": PAGE}, {**outer, "offset": PAGE, "dim": self.dim}
        return LayerPages(make(el.spec(self.dtype, **keys)), make(el.spec(self.dtype, **values)))


@record
class RecurrentState:
    """A float32 summary of all the tokens so far, in a slot."""

    axes: tuple[tuple[str, int], ...]

    @property
    def unit_bytes(self) -> int:
        """Of one slot."""
        return math.prod(extent for _, extent in self.axes) * FLOAT32.itemsize

    def made(self, slots: int, make: Callable[[TensorType], Any]) -> LayerSlots:
        return LayerSlots(make(el.spec("float32", **{RecurrentSlots.axis: slots}, **dict(self.axes))))


DeclaredState = PagedState | RecurrentState
HeldState = LayerPages | LayerSlots
