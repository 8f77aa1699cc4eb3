"""Products in tiles, for what cuBLAS cannot do: groups whose sizes only the device knows, and sums in integers."""

from __future__ import annotations

from functools import lru_cache

from einloom._backends.cuda.kernels.launches import Frame, Work, launch
from einloom._backends.cuda.kernels.product_walk import Walk, WalkedTile, plan_walk, walking
from einloom._backends.cuda.kernels.source import IN_MEMORY, IN_REGISTER, CudaModule, CudaSource
from einloom._compiler.lowering.kernels import ProductKernel
from einloom._compiler.lowering.terms import Ref, Size

_SIDE, _TEAM = 64, 256  # as in many_rows.cuh


def many_row_launches(kernel: ProductKernel, frame: Frame) -> list[Work]:
    walk = plan_walk(kernel, frame, _SIDE, _SIDE)
    return launch(_module(walk, frame.general), frame.count(walk.grid), _TEAM)


@lru_cache(maxsize=1024)
def _module(walk: Walk, general: bool) -> CudaModule:
    source, kernel = CudaSource(general, "operands", "many_rows"), walk.kernel
    real, products = IN_REGISTER[kernel.dtype], range(len(kernel.products))
    source.line(f"__shared__ {'IntegerTile' if kernel.in_integers else f'FloatTile<{real}>'} tile;")
    with walking(source, walk) as walked:
        source.line(f"{real} results[{len(products)}][SUMS];")
        for product, factors in enumerate(kernel.products):
            with source.block("if (threadIdx.x < SIDE)"):
                source.line(f"tile.starts.rows[threadIdx.x] = {walked.left_start(factors, 'threadIdx.x')};")
                source.line(f"tile.starts.columns[threadIdx.x] = {walked.right_start(factors, 'threadIdx.x')};")
            source.line("__syncthreads();")
            arguments = ", ".join([*_operands(source, kernel, walked, product), *walked.depths(factors)])
            source.line(f"tile.multiply(results[{product}], {arguments});")
        source.line("#pragma unroll 1")
        with source.block("for (int sum = 0; sum < SUMS; sum++)"):
            walked.finish("tile.row(sum)", "tile.column(sum)", [f"results[{product}][sum]" for product in products])
    return source.finish(_TEAM)


def _operands(source: CudaSource, kernel: ProductKernel, walked: WalkedTile, product: int) -> tuple[str, str]:
    def strided(ref: Ref, step: Size) -> str:
        element, along_depth = IN_MEMORY[ref.dtype], str(step == 1).lower()
        members = f"(const {element}*){source.size(ref.base)}, {source.size(step)}"
        return f"StridedOperand<{element}, {along_depth}>{{{members}}}"

    left, right, *_ = kernel.products[product]
    if kernel.in_integers:
        return f"(const i32*){source.size(left.base)}", walked.blocks(product)
    if right.blocks is None:
        return strided(left, left.strides[-1]), strided(right, right.strides[-2])
    members = f"{walked.blocks(product)}, {source.size(right.strides[-2])}"
    return strided(left, left.strides[-1]), f"TransposedBlocks<{right.blocks.format.name}>{{{members}}}"
