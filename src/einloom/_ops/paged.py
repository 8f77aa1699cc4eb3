"""Attention over keys and values that lie in pages, for the tokens of many sequences laid end to end.

    q        [token, heads, group, dim]
    keys     [page, heads, dim, PAGE]      transposed, so that vectors run along the keys
    values   [page, heads, PAGE, dim]
    tables   [sequence, column]            each sequence's pages, in order
    owners   [token]                       each token's sequence
    limits   [token]                       a token sees its sequence's keys before this position

The indices must be in range. Unused columns of a table may name any page, and unused slots may hold anything.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from einloom._ir.builder import emit_one
from einloom._ir.extents import product
from einloom._ir.primitive import Composite, Labels
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.attention import Attention, AttentionOperands, Segments
from einloom._ops.indexing import Gather, Scatter
from einloom._ops.reductions import reduce
from einloom._ops.rules import require
from einloom._ops.shapes import broadcast, iota, permute, rename, reshape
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


@dataclass(frozen=True)
class PagedAttention(Composite):
    name = "paged_attention"
    scale: float

    def infer(self, *operands: TensorType) -> TensorType:
        q, keys, values, tables, owners, limits = operands
        (tokens, heads, group, dim), pages = q.shape, keys.shape[0]
        shapes_fit = keys.shape == (pages, heads, dim, PAGE) and values.shape == (pages, heads, PAGE, dim)
        shapes_fit &= isinstance(group, int) and isinstance(dim, int)
        indices_fit = len(tables.shape) == 2 and owners.shape == limits.shape == (tokens,)
        indices_fit &= tables.dtype == owners.dtype == limits.dtype == INT64
        dtypes_fit = q.dtype in (FLOAT32, FLOAT64) and keys.dtype == values.dtype
        dtypes_fit &= keys.dtype == q.dtype or widens(keys.dtype, q.dtype)
        require(shapes_fit and indices_fit and dtypes_fit, self, *operands)
        return q

    def labels(self, *_: TensorType) -> Labels:
        by_heads = [None, "heads", None, None]
        return Labels([by_heads, by_heads, by_heads, [None, None], [None], [None]], [by_heads])

    def decompose(self, *operands: Value) -> Sequence[Value]:
        """Gathers every sequence's pages into one row of keys, in which each sequence is a segment."""
        q, keys, values, tables, owners, limits = (rename(operand, None) for operand in operands)
        (tokens, heads, group, _), (sequences, columns) = q.shape, tables.shape
        span = columns * PAGE
        lengths = _lengths(owners, limits, tables)
        k = _gathered(permute(keys, (1, 0, 3, 2)), tables, lengths)
        v = _gathered(permute(values, (1, 0, 2, 3)), tables, lengths)

        rows = heads, group, tokens
        limit = broadcast(ew.add(ew.multiply(owners, span), limits), rows, [2])
        of_keys = broadcast(reshape(iota((sequences, span), 0), (sequences * span,)), k.shape[:2], [1])
        segments = Segments(broadcast(owners, rows, [2]), of_keys)
        flat = AttentionOperands(permute(q, (1, 2, 0, 3)), k, v, limit, segments=segments)
        result = emit_one(Attention(self.scale, segmented=True), *flat.in_order())
        return [rename(permute(result, (2, 0, 1, 3)), operands[0].names)]


def _lengths(owners: Value, limits: Value, tables: Value) -> Value:
    """How many keys of each sequence some token sees."""
    grid = tables.shape[0], owners.shape[0]
    is_own = ew.equal(iota(grid, 0), broadcast(owners, grid, [1]))
    return reduce("max", ew.select(is_own, broadcast(limits, grid, [1]), 0), [1])


def _gathered(pages: Value, tables: Value, lengths: Value) -> Value:
    """From [heads, page, PAGE, dim] to [heads, key, dim], with zeros where no token looks."""
    (heads, _, _, dim), (sequences, columns) = pages.shape, tables.shape
    shape = heads, sequences, columns, PAGE, dim
    found = emit_one(Gather(1), pages, broadcast(tables, shape, [1, 2]))
    positions = ew.add(ew.multiply(iota(shape, 2), PAGE), iota(shape, 3))
    filled = ew.select(ew.less(positions, broadcast(lengths, shape, [1])), found, 0)
    return reshape(filled, (heads, sequences * columns * PAGE, dim))


@dataclass(frozen=True)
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
