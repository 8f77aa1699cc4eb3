"""Attention's kernels, as plain data like those in `kernels`."""

from __future__ import annotations

from typing import NamedTuple

from einloom._compiler.lowering.terms import Ref, Size
from einloom._ops.attention import Segments
from einloom._ops.scoring import ScoreFunction
from einloom._storage.dtypes import DType

MOST_ROWS_IN_PARTS = 16
PAGED_PARTIALS = 1024  # how many partial results, each of one token over one part of its keys, there is room for


class AttentionGradients(NamedTuple):
    """What the backward kernel has besides: the output's cotangent, and where those of q, k and v go."""

    cotangent: Ref
    dq: Ref
    dk: Ref
    dv: Ref


class AttentionKernel(NamedTuple):
    """Strides cover `shared`, then `rows` (queries, then groups) or the keys, then features or the keys."""

    shared: tuple[Size, ...]
    rows: tuple[Size, ...]
    keys: Size
    dim: Size
    value_dim: Size
    dtype: DType
    scoring: ScoreFunction
    q: Ref
    k: Ref
    v: Ref
    limit: Ref
    start: Ref | None
    sinks: Ref | None
    bias: Ref | None
    segments: Segments[Ref] | None
    output: Ref
    logsumexp: Ref | None
    gradients: AttentionGradients | None
    rounds_weights: bool = False
    parts: int = 1
    partials: Ref | None = None  # with few rows it fills these and not the output; see `MergeKernel`


class MergeKernel(NamedTuple):
    """Finishes an attention of few rows that has gone over its keys in `parts`, and does nothing for many rows.

    `partials` is `[*shared, row, part, value_dim + 2]`: the weighted sums, the largest score and the sum of weights.
    """

    shared: tuple[Size, ...]
    rows: tuple[Size, ...]
    value_dim: Size
    parts: int
    partials: Ref
    output: Ref


class PagedAttentionKernel(NamedTuple):
    """See `PagedAttention` for the operands. The keys, the values and the output are contiguous.

    With few tokens it fills `partials[entry, heads, group, dim + 2]`, and a second kernel, which `only_folds`, the
    output. With many, the second does nothing.
    """

    tokens: Size
    heads: Size
    group: int
    dim: int
    pages: Size
    sequences: Size
    columns: Size
    dtype: DType
    scoring: ScoreFunction
    window: int | None
    q: Ref
    keys: Ref
    values: Ref
    tables: Ref
    owners: Ref
    limits: Ref
    sinks: Ref | None
    output: Ref
    partials: Ref
    only_folds: bool
