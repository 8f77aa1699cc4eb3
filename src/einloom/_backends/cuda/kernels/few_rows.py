"""Products of a few rows, as in decoding: the weights are read as they are stored, and the epilogue follows at once.

A block's threads share the depth of a narrow strip of columns. Each reads 16 bytes at a time along whichever axis the
weight is contiguous, and multiplies them by up to eight rows.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from einloom._backends.cuda.kernels.block_arrays import WIDEST_LOAD
from einloom._backends.cuda.kernels.blocks import is_in_packets
from einloom._backends.cuda.kernels.launches import THREADS, WARP, Frame, Work, launch
from einloom._backends.cuda.kernels.product_walk import Walk, WalkedTile, plan_walk, walking
from einloom._backends.cuda.kernels.source import IN_MEMORY, IN_REGISTER, CudaModule, CudaSource
from einloom._compiler.lowering.kernels import Factors, ProductKernel
from einloom._integers import round_up
from einloom._ops.block_rounding import RUN
from einloom._storage.dtypes import FLOAT32

MOST_ROWS = 8  # that a block takes at once
_HEIGHTS = 1, 4, MOST_ROWS  # each is another kernel
_ENOUGH_BLOCKS = 128  # to give each multiprocessor of a large GPU one
_SHARED_BYTES = 48 << 10


class _Team(NamedTuple):
    """The threads of a block."""

    columns: int  # of each thread
    across: int  # threads with different columns
    most_threads: int

    @property
    def width(self) -> int:
        return self.columns * self.across


_ALONG_DEPTH = _Team(columns=4, across=1, most_threads=128)  # four columns share each load of a row
_SINGLE_COLUMNS = _Team(columns=1, across=16, most_threads=THREADS)


def few_row_launches(kernel: ProductKernel, frame: Frame, rows: int, swapped: bool = False) -> list[Work]:
    """`rows` is how many to expect for each matrix."""
    height = next((own for own in _HEIGHTS if rows <= own), MOST_ROWS)
    deepest = max(kernel.products, key=lambda factors: frame.size(factors.k))
    team = _team(kernel, deepest, frame, height)
    walk = plan_walk(kernel, frame, height, team.width)._replace(swapped=swapped)
    methods = tuple(_method(kernel, factors, frame, team) for factors in kernel.products)

    at_once = {"in_integers": RUN, "along_depth": _packet(deepest)}.get(_method(kernel, deepest, frame, team), 1)
    busy = max(frame.size(deepest.k) // at_once, 1) * team.across
    threads = min(round_up(busy, WARP), team.most_threads)
    return launch(_module(walk, team, methods, frame.general), frame.count(walk.grid), threads)


def _packet(factors: Factors) -> int:
    return WIDEST_LOAD // factors.right.dtype.itemsize


def _team(kernel: ProductKernel, deepest: Factors, frame: Frame, height: int) -> _Team:
    if kernel.in_integers or frame.size(deepest.right.strides[-1]) != 1:
        return _ALONG_DEPTH
    narrow, wide = (_Team(_packet(deepest), across, THREADS) for across in (2, 4))
    if _method(kernel, deepest, frame, narrow) != "along_columns":
        return _SINGLE_COLUMNS
    fills_gpu = frame.count((*kernel.batch, kernel.n)) >= _ENOUGH_BLOCKS * wide.width
    tiles = len(kernel.products) * THREADS // WARP
    return wide if fills_gpu and tiles * height * wide.width * FLOAT32.itemsize < _SHARED_BYTES else narrow


def _method(kernel: ProductKernel, factors: Factors, frame: Frame, team: _Team) -> str:
    """The best of the ways in `few_rows.cuh` that the operands' strides allow."""
    if kernel.in_integers:
        return "in_integers"
    left, right, packet = factors.left, factors.right, _packet(factors)
    if kernel.dtype != FLOAT32:
        return "strided"
    if frame.size(kernel.n) % team.columns == 0 and team.columns > 1 and is_in_packets(frame, right, -1, team.columns):
        return "along_columns"
    both_fit = is_in_packets(frame, left, -1, packet) and is_in_packets(frame, right, -2, packet)
    return "along_depth" if both_fit and frame.size(factors.k) % packet == 0 else "strided"


@lru_cache(maxsize=1024)
def _module(walk: Walk, team: _Team, methods: tuple[str, ...], general: bool) -> CudaModule:
    source, real = CudaSource(general, "operands", "few_rows"), IN_REGISTER[walk.kernel.dtype]
    size, products = walk.height * walk.width, range(len(methods))
    source.line(f"__shared__ {real} of_warps[{len(methods)}][{team.most_threads // WARP}][{size}];")
    with walking(source, walk) as tile:
        for product in products:
            with source.block(""):
                source.line(f"FewRows<{real}, {walk.height}, {team.columns}, {team.across}> sums;")
                _add_product(source, walk, team, tile, product, methods[product])
                source.line(f"sums.gather_into(of_warps[{product}][threadIdx.x / 32]);")
        source.line("__syncthreads();")
        with source.block(f"for (int element = threadIdx.x; element < {size}; element += blockDim.x)"):
            sums = [f"across_tiles(of_warps[{product}], element)" for product in products]
            tile.finish(f"element / {walk.width}", f"element % {walk.width}", sums)
        source.line("__syncthreads();")
    return source.finish(team.most_threads)


def _add_product(source: CudaSource, walk: Walk, team: _Team, tile: WalkedTile, product: int, method: str) -> None:
    factors, first_column = walk.kernel.products[product], f"threadIdx.x % {team.across} * {team.columns}"
    rows = [tile.left_start(factors, str(row)) for row in range(walk.height)]
    columns = [tile.right_start(factors, f"{first_column} + {column}") for column in range(team.columns)]
    source.line(f"const i64 rows[] = {{{', '.join(rows)}}}, columns[] = {{{', '.join(columns)}}};")
    left, right = (f"(const {IN_MEMORY[ref.dtype]}*){source.size(ref.base)}" for ref in (factors.left, factors.right))
    if method == "in_integers":
        operands = f"{left}, rows, {tile.blocks(product)}, columns"
    else:
        left_step, right_step = source.size(factors.left.strides[-1]), source.size(factors.right.strides[-2])
        operands = f"{left}, rows, {left_step}, {right}, columns, {right_step}"
    source.line(f"sums.add_{method}({operands}, {tile.depths(factors)[1]});")
