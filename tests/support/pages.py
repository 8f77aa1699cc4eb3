"""The engine's two primitives, called on plain arrays."""

import numpy as np

import einloom as el
from einloom._ir.builder import emit_one
from einloom._ops.paged import PAGE, PagedAttention, WritePages


def apply(primitive, *operands):
    return el.Tensor(emit_one(primitive, *((x if isinstance(x, el.Tensor) else el.tensor(x))._value for x in operands)))


def paged_attention(*operands, scale=0.3, **options):
    return apply(PagedAttention(scale, **options), *operands)


def write_pages(*operands, transposed):
    return apply(WritePages(transposed), *operands)


def random_pages(rng, lengths, heads, dim, dtype="float32"):
    """Keys, values and tables for sequences of these lengths, in shuffled pages. Every unused slot holds NaN."""
    columns = -(-max(lengths) // PAGE)
    tables = rng.permutation(len(lengths) * columns).reshape(len(lengths), columns)
    keys, values = np.full((2, tables.size, PAGE, heads, dim), np.nan, dtype)
    for table, length in zip(tables, lengths):
        positions = np.arange(length)
        for store in (keys, values):
            store[table[positions // PAGE], positions % PAGE] = rng.standard_normal((length, heads, dim))
    return np.ascontiguousarray(keys.transpose(0, 2, 3, 1)), np.ascontiguousarray(values.swapaxes(1, 2)), tables
