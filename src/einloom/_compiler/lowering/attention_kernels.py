"""Attention's kernels, as plain data like those in `kernels`."""

from __future__ import annotations

from typing import NamedTuple

from einloom._compiler.lowering.terms import Body, Ref, Size
from einloom._ops.attention import Segments
from einloom._ops.score_graph import ReadSide
from einloom._ops.scoring import ScoreFunction
from einloom._storage.dtypes import DType

MOST_ROWS_IN_PARTS = 16
PAGED_PARTIALS = 1024  # how many partial results, each of one token over one part of its keys, there is room for
SCORE_TERM, COTANGENT_TERM = 0, 1  # in a `ScoreBody`: the score as it comes, and the cotangent of the new one


class ScoreRead(NamedTuple):
    """One of a score graph's reads. The numbers are those of terms."""

    side: ReadSide
    source: Ref
    element: int  # which the kernel supplies
    place: int | None = None  # the index into a table, which the kernel clamps below `entries`
    entries: Size = 0
    cotangent: int | None = None  # of the element, if the read is learnt
    # The CPU adds the cotangents up, in the shape of the source. CUDA stores each pair's, and its index beside it.
    gradient: Ref | None = None
    indices: Ref | None = None


class ScoreBody(NamedTuple):
    """A score graph as terms, for one pair of a query and a key. It names no buffer, so layers share a kernel."""

    body: Body
    reads: tuple[ScoreRead, ...]
    result: int
    of_score: int | None  # the cotangent of the score as it comes, in the backward kernel

    @property
    def learnt(self) -> list[ScoreRead]:
        return [read for read in self.reads if read.gradient is not None]

    @property
    def passes_cotangents_on(self) -> bool:
        """Whether the backward pass has nothing to do for it, as when it adds a fixed bias."""
        return self.of_score == COTANGENT_TERM and not self.learnt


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
    parts: int = 1  # of the keys; for a gradient, of the rows, and then `dk` and `dv` have a stride for them
    partials: Ref | None = None  # with few rows it fills these and not the output; see `MergeKernel`
    score: ScoreBody | None = None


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
