"""Kernels as plain data, which a back end turns into code.

A kernel refers to buffers and dynamic extents by argument number only, so the layers of a model share their kernels,
and a kernel's `repr` is its identity in the disk cache.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from einloom._compiler.lowering.terms import Argument, Body, Indexed, Ref, Size
from einloom._ops.attention import Segments
from einloom._ops.block_rounding import RUN
from einloom._storage.block_table import WORD_BYTES, BlockFormat
from einloom._storage.dtypes import DType
from einloom._storage.layouts import Panels

MOST_ROWS_IN_PARTS = 16
PAGED_PARTIALS = 1024  # how many partial results, each of one token over one part of its keys, there is room for
CODE_WORDS = RUN // WORD_BYTES


class LoopKernel(NamedTuple):
    """Threads share out the `kept` axes; the `reduced` ones are walked in order. Strides cover both, kept first.

    Vectors run along the last reduced axis if `along_rows`, and else along the last kept one.
    """

    kept: tuple[Size, ...]
    reduced: tuple[Size, ...]
    along_rows: bool
    body: Body


class Factors(NamedTuple):
    left: Ref  # [*batch, m, k]
    right: Ref  # [*batch, k, n]
    k: Size
    in_bfloat16: bool = False  # both are, in the program and not only in memory


class ProductKernel(NamedTuple):
    """Matrix products of one shape, and an epilogue over `[*batch, m, n]` that combines and stores them.

    `in_integers`, each right operand is in blocks along `k`, and each left one is what a `RoundingKernel` wrote.
    """

    dtype: DType
    batch: tuple[Size, ...]
    m: Size
    n: Size
    products: tuple[Factors, ...]
    body: Body
    in_integers: bool = False


class RoundingKernel(NamedTuple):
    """Rounds rows for a product with weights in `format`. Each run becomes a record of `record_words`."""

    format: BlockFormat
    rows: tuple[Size, ...]
    depth: int
    source: Ref
    target: Ref


def record_words(format_: BlockFormat) -> int:
    return CODE_WORDS + 1 + RUN // format_.group


class DequantiseKernel(NamedTuple):
    """Reads whole outputs of a quantised weight as floats. Strides cover the `rows`."""

    rows: tuple[Size, ...]
    depth: int
    source: Ref
    indexed: Indexed | None
    target: Ref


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
    scale: float
    q: Ref
    k: Ref
    v: Ref
    limit: Ref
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
    scale: float
    q: Ref
    keys: Ref
    values: Ref
    tables: Ref
    owners: Ref
    limits: Ref
    output: Ref
    partials: Ref
    only_folds: bool


class GroupedProductKernel(NamedTuple):
    """See `GroupedContract`. The rows and the output are contiguous."""

    m: Size
    k: Size
    n: Size
    choices: Size  # the number of matrices
    rows: Ref
    matrices: Ref
    groups: Ref
    output: Ref


class RowKernel(NamedTuple):
    """`operation` ("cumsum" or "top_indices") turns each row of `length` elements into `results` elements."""

    operation: str
    rows: tuple[Size, ...]
    length: Size
    results: Size
    source: Ref
    target: Ref


class PackKernel(NamedTuple):
    """Copies a weight from argument 0 into panels at argument 1."""

    dtype: DType
    layout: Panels


class InterleaveKernel(NamedTuple):
    """Copies a file's rows of blocks from argument 0 into panels at argument 1."""

    format: BlockFormat
    outputs: Size
    blocks: Size


class CollectiveKernel(NamedTuple):
    """Calls MPI on contiguous buffers. See `MpiCall`."""

    function: str
    handles: tuple[Argument, ...]
    elements: Size
    source: Ref
    target: Ref


Kernel: TypeAlias = (
    CollectiveKernel
    | LoopKernel
    | ProductKernel
    | AttentionKernel
    | MergeKernel
    | PagedAttentionKernel
    | GroupedProductKernel
    | RowKernel
    | PackKernel
    | RoundingKernel
    | DequantiseKernel
    | InterleaveKernel
)
