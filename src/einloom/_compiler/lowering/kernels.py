"""Kernels as plain data, which a back end turns into code.

A kernel refers to buffers and dynamic extents by argument number only, so the layers of a model share their kernels,
and a kernel's `repr` is its identity in the disk cache.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from einloom._compiler.lowering.attention_kernels import AttentionKernel, MergeKernel, PagedAttentionKernel
from einloom._compiler.lowering.recurrence_kernels import RecurrenceKernel
from einloom._compiler.lowering.terms import Argument, Body, Indexed, Ref, Size
from einloom._ops.block_rounding import RUN
from einloom._ops.mpi import ShardFunction
from einloom._storage.block_table import WORD_BYTES, BlockFormat
from einloom._storage.dtypes import DType
from einloom._storage.layouts import Panels

CODE_WORDS = RUN // WORD_BYTES
ALIGNED_RECORD_WORDS = CODE_WORDS + 4  # of a rounded run on a GPU
FEW_SUMS = 16  # a product with no more rows than this, of a transposed left operand, has a path of its own


class LoopKernel(NamedTuple):
    """Threads share out the `kept` axes; the `reduced` ones are walked in order. Strides cover both, kept first.

    Vectors run along the last reduced axis if `along_rows`, and else along the last kept one. If it is
    `tiled`, nothing is reduced, and some of its memory is contiguous along the last kept axis but one. That axis may be
    as short as 2, if such memory has no gaps.
    """

    kept: tuple[Size, ...]
    reduced: tuple[Size, ...]
    along_rows: bool
    body: Body
    tiled: bool = False


class Nesting(NamedTuple):
    """The axes that stand for a matrix's rows, and those for its depth, where no one stride walks them."""

    rows: tuple[Size, ...]
    depth: tuple[Size, ...]


class Factors(NamedTuple):
    left: Ref  # [*batch, m, k]
    right: Ref  # [*batch, k, n]
    k: Size
    in_bfloat16: bool = False  # both are, in the program and not only in memory
    nesting: Nesting | None = None  # then the left is `[*batch, *rows, *depth]`


class RowOrder(NamedTuple):
    """Rows sorted by their group. Those that have none come last."""

    numbers: Ref  # of the rows, in that order
    starts: Ref  # where each group's begin among them, and then where the last group's end
    used: Ref  # how many groups have rows, and then those groups; a GPU has them in slots instead


class SortKernel(NamedTuple):
    rows: Size
    choices: Size  # the number of groups
    groups: Ref
    order: RowOrder


class GroupedRows(NamedTuple):
    """Each entry of the batch is a group, and has only its own of the `m` rows. Left operands are `[*shape, k]`."""

    order: RowOrder
    shape: tuple[Size, ...]


class GroupedDepth(NamedTuple):
    """Each entry of the batch is a group, and sums only from its own start along `k` to the next one's."""

    starts: Ref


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
    grouping: GroupedRows | GroupedDepth | None = None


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


class GroupedProductKernel(NamedTuple):
    """A `GroupedContract` in `one_chain`. The rows and the output are contiguous."""

    m: Size
    k: Size
    n: Size
    choices: Size  # the number of matrices
    rows: Ref
    matrices: Ref
    groups: Ref
    output: Ref


class RowKernel(NamedTuple):
    """The primitive named `operation` turns each row of `length` elements into `results` elements."""

    operation: str
    rows: tuple[Size, ...]
    length: Size
    results: Size
    source: Ref
    target: Ref
    factors: Ref | None = None  # of "scaled_sums"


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

    function: ShardFunction
    handles: tuple[Argument, ...]
    elements: Size
    source: Ref
    target: Ref


class InlinedKernel(NamedTuple):
    kernel: Any
    arguments: tuple[Argument, ...]  # which of the enclosing kernel's each of its own is


class SerialKernel(NamedTuple):
    """One task runs its body `times` times, or for good, but only while a boolean `flag` has the `wanted` value."""

    times: Size | None
    body: tuple[Any, ...]  # each an `InlinedKernel` or a `SerialKernel`
    flag: Ref | None = None
    wanted: bool = True


Kernel: TypeAlias = (
    SerialKernel
    | CollectiveKernel
    | LoopKernel
    | ProductKernel
    | AttentionKernel
    | MergeKernel
    | PagedAttentionKernel
    | GroupedProductKernel
    | RecurrenceKernel
    | RowKernel
    | SortKernel
    | PackKernel
    | RoundingKernel
    | DequantiseKernel
    | InterleaveKernel
)
