"""How the blocks of our own product kernels share out a result, whether its rows are grouped or not.

A block takes a strip of columns of one matrix, and every `splits`-th tile of that matrix's rows. Blocks that read the
same strip are neighbours, so that they find it in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from einloom._backends.cuda.kernels.blocks import block_count, blocks_object
from einloom._backends.cuda.kernels.launches import Frame
from einloom._backends.cuda.kernels.row_sorting import slot_count
from einloom._backends.cuda.kernels.source import CudaSource
from einloom._backends.cuda.kernels.terms import CudaEvaluation
from einloom._compiler.lowering.kernels import Factors, GroupedDepth, GroupedRows, ProductKernel
from einloom._compiler.lowering.terms import Size
from einloom._integers import ceil_div

_IMBALANCE = 2  # how many times the mean a group's rows may be before its blocks take several tiles each


class Walk(NamedTuple):
    kernel: ProductKernel
    height: int  # of a tile
    width: int
    grid: tuple[Size, ...]  # the batch or the slots, then the strips and the splits
    block_counts: tuple[int, ...]  # of each right operand
    swapped: bool = False  # the kernel's factors are those of the transposed product, but its epilogue is not


def plan_walk(kernel: ProductKernel, frame: Frame, height: int, width: int) -> Walk:
    def size(value: int, *sources: Size) -> Size:
        """Part of the code only if it cannot change with an extent."""
        return value if all(isinstance(own, int) for own in sources) else frame.number(value)

    (m, n), outer = frame.sizes([kernel.m, kernel.n]), kernel.batch
    splits = ceil_div(m, height)
    if isinstance(kernel.grouping, GroupedRows):
        matrices = frame.count(kernel.batch)
        outer = (size(slot_count(m, matrices), kernel.m, *kernel.batch),)
        splits = min(splits, ceil_div(_IMBALANCE * m, height * max(matrices, 1)))
    grid = (*outer, size(ceil_div(n, width), kernel.n), size(splits, kernel.m, *kernel.batch))
    return Walk(kernel, height, width, grid, tuple(block_count(frame, factors.right) for factors in kernel.products))


class WalkedTile:
    """Expressions for one tile. Rows and columns count from its corner; those beyond the result repeat its last."""

    def __init__(self, source: CudaSource, walk: Walk, entry: list[str], top: str, end: str, side: str) -> None:
        self._source, self._walk, self._kernel = source, walk, walk.kernel
        self._entry, self._top, self._end, self._side = entry, top, end, side

    def _row(self, row: str) -> str:
        source, grouping = self._source, self._kernel.grouping
        place = source.define("i64", f"op_minimum({self._top} + {row}, {self._end} - 1)")
        if not isinstance(grouping, GroupedRows):
            return place
        return source.define("i64", f"read({source.pointer(grouping.order.numbers, [place])})")

    def _column(self, column: str) -> str:
        source = self._source
        return source.define("i64", f"op_minimum({self._side} + {column}, {source.size(self._kernel.n)} - 1)")

    def left_start(self, factors: Factors, row: str) -> str:
        """In elements of the operand's memory."""
        source, grouping, number = self._source, self._kernel.grouping, self._row(row)
        position = [*self._entry, number]
        if isinstance(grouping, GroupedRows):
            position = source.position(number, grouping.shape)
        return f"({source.size(factors.left.offset)} + {source.dot(position, factors.left.strides)})"

    def right_start(self, factors: Factors, column: str) -> str:
        source, position = self._source, [*self._entry, "0", self._column(column)]
        return f"({source.size(factors.right.offset)} + {source.dot(position, factors.right.strides)})"

    def blocks(self, product: int) -> str:
        return blocks_object(self._source, self._kernel.products[product].right, self._walk.block_counts[product])

    def depths(self, factors: Factors) -> tuple[str, str]:
        """Where its sums start and stop. Rows without a matrix have no terms."""
        source, grouping, depth = self._source, self._kernel.grouping, self._source.size(factors.k)
        if isinstance(grouping, GroupedDepth):
            start = source.pointer(grouping.starts, self._entry)
            return f"read({start})", f"read({start} + 1)"
        if isinstance(grouping, GroupedRows):
            return "0", f"({self._entry[0]} < {source.product(self._kernel.batch)} ? {depth} : 0)"
        return "0", depth

    def finish(self, row: str, column: str, sums: Sequence[str]) -> None:
        """The epilogue for one element, from an expression for each product."""
        source, body = self._source, self._kernel.body
        inside = f"{self._top} + {row} < {self._end} && {self._side} + {column} < {source.size(self._kernel.n)}"
        with source.block(f"if ({inside})"):
            place = [self._row(row), self._column(column)]
            entry = ["0"] if isinstance(self._kernel.grouping, GroupedRows) else self._entry
            names = [source.define("auto", total) for total in sums]
            known = {term: names[product] for term, product in body.products().items()}
            position = [*entry, *(place[::-1] if self._walk.swapped else place)]
            CudaEvaluation(source, body, position, known).store(body.stores)


@contextmanager
def walking(source: CudaSource, walk: Walk) -> Iterator[WalkedTile]:
    """The loops over a block's tiles, which all of its threads go through together."""
    kernel = walk.kernel
    with ExitStack() as loops:
        task = loops.enter_context(source.loop("blockIdx.x", source.product(walk.grid), "gridDim.x"))
        *entry, strip, split = source.position(task, walk.grid)
        first, end = "0", source.size(kernel.m)
        if isinstance(kernel.grouping, GroupedRows):
            order = kernel.grouping.order
            group = source.define("i64", f"read({source.pointer(order.used, entry)})")
            source.line(f"if ({group} < 0) continue;")
            start, has_matrix = source.pointer(order.starts, [group]), f"{group} < {source.product(kernel.batch)}"
            entry, first = [group], source.define("i64", f"read({start})")
            end = source.define("i64", f"{has_matrix} ? read({start} + 1) : {end}")
        side = source.define("i64", f"{strip} * {walk.width}")
        step = f"{source.size(walk.grid[-1])} * {walk.height}"
        top = loops.enter_context(source.loop(f"{first} + {split} * {walk.height}", end, step))
        yield WalkedTile(source, walk, entry, top, end, side)
