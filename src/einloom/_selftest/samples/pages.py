"""The engine's two primitives, called on plain arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._integers import ceil_div
from einloom._ir.builder import emit_one
from einloom._ir.primitive import Primitive
from einloom._ops.paged import PAGE, PagedAttention, WritePages
from einloom._storage.dtypes import Array


def apply(primitive: Primitive, *operands: Tensor | Array) -> Tensor:
    tensors = [x if isinstance(x, Tensor) else el.tensor(x) for x in operands]
    return Tensor(emit_one(primitive, *(x._value for x in tensors)))


def paged_attention(*operands: Tensor | Array, scale: float = 0.3, **options: Any) -> Tensor:
    return apply(PagedAttention(scale, **options), *operands)


def write_pages(*operands: Tensor | Array, transposed: bool) -> Tensor:
    return apply(WritePages(transposed), *operands)


def random_pages(
    rng: np.random.Generator, lengths: Sequence[int], heads: int, dim: int, dtype: str = "float32"
) -> tuple[Array, Array, Array]:
    """Keys, values and tables for sequences of these lengths, in shuffled pages. Every unused slot holds NaN."""
    columns = ceil_div(max(lengths), PAGE)
    tables = rng.permutation(len(lengths) * columns).reshape(len(lengths), columns)
    keys, values = np.full((2, tables.size, PAGE, heads, dim), np.nan, dtype)
    for table, length in zip(tables, lengths):
        positions = np.arange(length)
        for store in (keys, values):
            store[table[positions // PAGE], positions % PAGE] = rng.standard_normal((length, heads, dim))
    return np.ascontiguousarray(keys.transpose(0, 2, 3, 1)), np.ascontiguousarray(values.swapaxes(1, 2)), tables
