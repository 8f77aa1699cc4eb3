"""How a product is cut into register tiles and cache blocks."""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

from einloom._backends.cpu.kernels.code import Index, larger, select, smaller
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import FEW_SUMS, Factors, ProductKernel
from einloom._integers import ceil_div, round_up
from einloom._storage.dtypes import FLOAT32

STREAMED_ROWS = 24
STREAMS = 4
STRIP_LANES = 8  # a packed strip of the left operand has its rows as the lanes of one panel
_FEWEST_ROWS, _MOST_ROWS = 96, 1152  # that a block may have, if there are that many
_SLICE_ROWS, _MOST_SLICES = 32, 16
_WORTH_NARROWING = 0.85


class _Limits(NamedTuple):
    depth: int
    columns: int
    bytes: int  # of packed panels, which share L2 with what streams past


class Blocking(NamedTuple):
    """Computed alike from ints, for the demand, and from run-time values, in the kernel."""

    tile_rows: int
    width: int
    panels: Any
    rows: Any  # in a block
    depths: list[Any]  # of a block, for each product
    depth_blocks: Any
    block_panels: Any
    result_rows: Any  # how many rows of partial results are alive at once
    result_columns: Any
    slices: Any  # of a panel's rows, so that tasks get equal shares however few the panels are

    def scratch_parts(self, depth: Any) -> tuple[Any, Any, Any]:
        """Elements for one product's packed block, packed strip and partial results."""
        return depth * self.block_panels * self.width, depth * STRIP_LANES, self.result_rows * self.result_columns


def _narrow_width(kernel: ProductKernel, target: Target) -> int | None:
    """Of up to two vectors, if whole panels would be much padding, as for a low-rank adapter or a convolution."""
    if not isinstance(kernel.n, int) or any(factors.right.panel_axis is not None for factors in kernel.products):
        return None
    lanes, in_whole_panels = target.lanes(kernel.dtype), round_up(kernel.n, target.panel_width(kernel.dtype))
    if kernel.n <= lanes:
        # Half of a 512-bit vector is nearly twice as fast as a whole one that is half empty.
        halves = target.vector_bytes == 64 and not any(in_pairs(kernel, own, target) for own in kernel.products)
        return lanes // 2 if halves and kernel.n <= lanes // 2 else lanes
    return 2 * lanes if round_up(kernel.n, 2 * lanes) < _WORTH_NARROWING * in_whole_panels else None


def weighs_rows(kernel: ProductKernel, target: Target) -> bool:
    """Whether it makes a few weighted sums of a wide matrix's rows, as the gradient of a low-rank factor does.

    The time then goes into reading that matrix, so it is read where it lies, a few rows at a time and from end to end.
    """
    (left, right, _, _, nesting), *others = kernel.products
    if others or nesting or kernel.grouping or not isinstance(kernel.m, int) or not isinstance(kernel.n, int):
        return False
    are_plain = left.dtype == right.dtype == kernel.dtype and right.panel_axis is None and not right.blocks
    fits = 1 < kernel.m <= FEW_SUMS and kernel.n % _half_panel(kernel, target) == 0
    return are_plain and fits and left.strides[-2] == right.strides[-1] == 1


def _half_panel(kernel: ProductKernel, target: Target) -> int:
    return target.panel_width(kernel.dtype) // 2


def in_pairs(kernel: ProductKernel, factors: Factors, target: Target) -> bool:
    """Whether the CPU's bfloat16 instruction does it."""
    if factors.nesting is not None:
        run = factors.nesting.depth[-1]
        if factors.left.strides[-1] != 1 or not isinstance(run, int) or run % 2:
            return False
    return factors.in_bfloat16 and kernel.dtype == FLOAT32 and target.multiplies_bfloat16


def packs_left(kernel: ProductKernel, factors: Factors, target: Target) -> bool:
    if factors.nesting is not None or weighs_rows(kernel, target):
        return False
    if in_pairs(kernel, factors, target):
        return factors.left.strides[-1] != 1
    direct = factors.left.dtype == kernel.dtype and factors.left.strides[-1] in (0, 1)
    narrow = _narrow_width(kernel, target)
    return not direct and (narrow is None or narrow > target.lanes(kernel.dtype))


def _limits(kernel: ProductKernel, target: Target) -> _Limits:
    if weighs_rows(kernel, target):
        return _Limits(32, 4096, target.l2_bytes)  # as many rows as a CPU follows at once
    if any(factors.left.strides[-1] not in (0, 1) and not factors.nesting for factors in kernel.products):
        # A transposed strip is gathered again for each block, so blocks are wide and shallow.
        return _Limits(320, 512, target.l2_bytes * 5 // 8)
    return _Limits(768, 256, target.l2_bytes * 7 // 16)  # a strip this deep fits in L1


def plan_blocking(kernel: ProductKernel, target: Target, m: Index, n: Index, depths: list[Index]) -> Blocking:
    tile, width = target.tile_rows, target.panel_width(kernel.dtype)
    if narrow := _half_panel(kernel, target) if weighs_rows(kernel, target) else _narrow_width(kernel, target):
        tile, width = STRIP_LANES, narrow
    limits, panels = _limits(kernel, target), ceil_div(n, width)
    # Elements of half the size let a block hold twice as many.
    density = 2 if all(in_pairs(kernel, factors, target) for factors in kernel.products) else 1

    # Few panels are hard to share among threads, and cheap to pack, so they take fewer rows at a time.
    most_rows = smaller(larger(panels * (2 * width), _FEWEST_ROWS), _MOST_ROWS)
    rows = block_size(m, blocks=larger(ceil_div(m, most_rows), 1), step=tile)

    depth_blocks = ceil_div(reduce(larger, depths, 1), limits.depth * density)
    # Whole panels deep, since a packed weight that is read transposed is contiguous only within one.
    depth_step = STRIP_LANES if weighs_rows(kernel, target) else target.panel_width(kernel.dtype)
    block_depths = [block_size(depth, depth_blocks, depth_step) for depth in depths]

    panels_in_cache = limits.bytes * density // (sum(block_depths) * (width * kernel.dtype.itemsize))
    block_panels = larger(smaller(smaller(panels_in_cache, limits.columns // width), panels), 1)
    block_panels = select(m <= STREAMED_ROWS, in_whole_streams(block_panels), block_panels)

    return Blocking(
        tile_rows=tile,
        width=width,
        panels=panels,
        rows=rows,
        depths=block_depths,
        depth_blocks=depth_blocks,
        block_panels=block_panels,
        result_rows=larger(select(depth_blocks > 1, rows, tile), STREAMED_ROWS),
        result_columns=in_whole_streams(block_panels) * width,
        slices=1 if kernel.grouping else larger(smaller(rows // _SLICE_ROWS, _MOST_SLICES), 1),
    )


def in_whole_streams(panels: Index) -> Any:
    return ceil_div(panels, STREAMS) * STREAMS


def block_size(total: Index, blocks: Index, step: int) -> Any:
    """The smallest multiple of `step` with which so many blocks cover the total."""
    steps = ceil_div(ceil_div(total, blocks), step)
    return larger(steps, 1) * step
