"""Attention over keys and values that lie in pages, for the tokens of many sequences laid end to end.

    q        [token, heads, group, dim]
    keys     [page, heads, dim, PAGE]      transposed, so that vectors run along the keys
    values   [page, heads, PAGE, dim]
    tables   [sequence, column]            each sequence's pages, in order
    owners   [token]                       each token's sequence
    limits   [token]                       a token sees its sequence's keys before this position
    sinks    [heads, group]                optional: one more score for each row, of a key without a value

With a window, a token sees only that many keys before its limit. The indices must be in range. Columns of a table that
no token sees may name any page, and slots that no token sees may hold anything.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from einloom._ir.builder import emit_one
from einloom._ir.extents import Extent, product
from einloom._ir.primitive import Composite, Labels
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.attention import AttentionOperands, attend
from einloom._ops.indexing import Gather, Scatter
from einloom._ops.reductions import reduce
from einloom._ops.rules import require
from einloom._ops.scoring import ScoreFunction
from einloom._ops.shapes import broadcast, iota, permute, rename, reshape
from einloom._records import record
from einloom._storage.dtypes import FLOAT32, FLOAT64, INT64, widens

PAGE = 16

T = TypeVar("T")


class PagedOperands(NamedTuple, Generic[T]):
    q: T
    keys: T
    values: T
    tables: T
    owners: T
    limits: T
    sinks: T | None = None

    def in_order(self) -> list[T]:
        """As the primitive takes them."""
        return [operand for operand in self if operand is not None]


@record
class PagedAttention(Composite):
    name = "paged_attention"
    scale: float
    window: int | None = None
    softcap: float | None = None

    @property
    def scoring(self) -> ScoreFunction:
        return ScoreFunction(self.scale, self.softcap)

    def infer(self, *operands: TensorType) -> TensorType:
        q, keys, values, tables, owners, limits, sinks = PagedOperands(*operands)
        (tokens, heads, group, dim), pages = q.shape, keys.shape[0]
        shapes_fit = keys.shape == (pages, heads, dim, PAGE) and values.shape == (pages, heads, PAGE, dim)
        shapes_fit &= isinstance(group, int) and isinstance(dim, int)
        indices_fit = len(tables.shape) == 2 and owners.shape == limits.shape == (tokens,)
        indices_fit &= tables.dtype == owners.dtype == limits.dtype == INT64
        dtypes_fit = q.dtype in (FLOAT32, FLOAT64) and keys.dtype == values.dtype
        dtypes_fit &= keys.dtype == q.dtype or widens(keys.dtype, q.dtype)
        sinks_fit = sinks is None or (sinks.dtype, sinks.shape) == (q.dtype, (heads, group))
        options_fit = all(option is None or option > 0 for option in (self.window, self.softcap))
        require(shapes_fit and indices_fit and dtypes_fit and sinks_fit and options_fit, self, *operands)
        return q

    def labels(self, *operands: TensorType) -> Labels:
        by_heads = [None, "heads", None, None]
        sinks = None if PagedOperands(*operands).sinks is None else by_heads[1:3]
        of_each = PagedOperands[Sequence[str | None]](by_heads, by_heads, by_heads, [None, None], [None], [None], sinks)
        return Labels(of_each.in_order(), [by_heads])

    def decompose(self, *operands: Value) -> Sequence[Value]:
        """Gathers every sequence's pages into one row of keys, of which each token sees a stretch."""
        q, keys, values, tables, owners, limits, sinks = PagedOperands(*(rename(x, None) for x in operands))
        (tokens, heads, group, _), (sequences, columns) = q.shape, tables.shape
        starts = ew.multiply(owners, columns * PAGE)
        stops = ew.add(starts, limits)
        if self.window is not None:
            starts = ew.maximum(starts, ew.subtract(stops, self.window))
        seen = _seen_by_any(starts, stops, sequences * columns * PAGE)
        rows = heads, group, tokens
        flat = AttentionOperands(
            q=permute(q, (1, 2, 0, 3)),
            k=_gathered(permute(keys, (1, 0, 3, 2)), tables, seen),
            v=_gathered(permute(values, (1, 0, 2, 3)), tables, seen),
            limit=broadcast(stops, rows, [2]),
            start=broadcast(starts, rows, [2]),
            sinks=None if sinks is None else broadcast(sinks, rows, [0, 1]),
        )
        return [rename(permute(attend(flat, self.scoring), (2, 0, 1, 3)), operands[0].names)]


def _seen_by_any(starts: Value, stops: Value, keys: Extent) -> Value:
    """For each key, whether it lies in some token's stretch."""
    grid = keys, starts.shape[0]
    has_started = ew.less_equal(broadcast(starts, grid, [1]), iota(grid, 0))
    farthest = reduce("max", ew.select(has_started, broadcast(stops, grid, [1]), 0), [1])
    return ew.less(iota((keys,), 0), farthest)


def _gathered(pages: Value, tables: Value, seen: Value) -> Value:
    """From [heads, page, PAGE, dim] to [heads, key, dim], with zeros where no token looks."""
    (heads, _, _, dim), (sequences, columns) = pages.shape, tables.shape
    shape = heads, sequences, columns, PAGE, dim
    found = emit_one(Gather(1), pages, broadcast(tables, shape, [1, 2]))
    filled = ew.select(broadcast(reshape(seen, shape[1:4]), shape, [1, 2, 3]), found, 0)
    return reshape(filled, (heads, sequences * columns * PAGE, dim))


@record
class WritePages(Composite):
    """Stores `entries[token, heads, dim]` at each token's page and slot, which no two tokens share."""

    name = "write_pages"
    transposed: bool  # as keys are

    def infer(self, store: TensorType, pages: TensorType, slots: TensorType, entries: TensorType) -> TensorType:
        tokens, heads, dim = entries.shape
        shapes_fit = store.shape[1:] == ((heads, dim, PAGE) if self.transposed else (heads, PAGE, dim))
        indices_fit = pages.shape == slots.shape == (tokens,) and pages.dtype == slots.dtype == INT64
        require(shapes_fit and indices_fit and entries.dtype == store.dtype, self, store, pages, slots, entries)
        return store

    def labels(self, *_: TensorType) -> Labels:
        by_heads = [None, "heads", None, None]
        return Labels([by_heads, [None], [None], by_heads[:3]], [by_heads])

    def decompose(self, store: Value, *operands: Value) -> Sequence[Value]:
        """One scatter into a flat view. Layers of one shape share its indices."""
        pages, slots, entries = (rename(operand, None) for operand in operands)
        tokens, heads, dim = entries.shape
        # A value is one row of the flat view, and a key is `dim` single elements.
        grid = (tokens, heads, dim) if self.transposed else (tokens, heads)
        line = ew.add(ew.multiply(broadcast(pages, grid, [0]), heads), iota(grid, 1))
        if self.transposed:
            line = ew.add(ew.multiply(line, dim), iota(grid, 2))
        places = ew.add(ew.multiply(line, PAGE), broadcast(slots, grid, [0]))
        flat = reshape(store, (product(store.shape),) if self.transposed else (product(store.shape[:3]), dim))
        written = emit_one(Scatter(0, add=False), flat, broadcast(places, entries.shape, range(len(grid))), entries)
        return [reshape(written, store.shape, store.names)]
