"""Products in tiles, for what cuBLAS cannot do: groups whose sizes only the device knows, and sums in integers."""

from __future__ import annotations

from functools import lru_cache

from einloom._backends.cuda.kernels.blocks import is_in_packets
from einloom._backends.cuda.kernels.launches import Frame, Work, launch
from einloom._backends.cuda.kernels.product_walk import Walk, WalkedTile, plan_walk, walking
from einloom._backends.cuda.kernels.source import IN_MEMORY, IN_REGISTER, CudaModule, CudaSource
from einloom._compiler.lowering.kernels import GroupedDepth, ProductKernel
from einloom._compiler.lowering.terms import Ref, Size
from einloom._storage.dtypes import FLOAT32, HALVES

_SIDE, _TEAM, _PACKET = 64, 256, 8  # as in many_rows.cuh


def many_row_launches(kernel: ProductKernel, frame: Frame) -> list[Work]:
    walk = plan_walk(kernel, frame, _SIDE, _SIDE)

    def order(ref: Ref, depth_axis: int, depth: Size) -> str:
        """Of `many_rows.cuh`. A group's own stretch of the depth may start anywhere."""
        has_whole_packets = frame.size(depth) % _PACKET == 0 and not isinstance(kernel.grouping, GroupedDepth)
        if ref.dtype in HALVES and has_whole_packets and is_in_packets(frame, ref, depth_axis, _PACKET):
            return "IN_PACKETS"
        return "ALONG_DEPTH" if ref.strides[depth_axis] == 1 else "ACROSS_DEPTH"

    orders = tuple((order(own.left, -1, own.k), order(own.right, -2, own.k)) for own in kernel.products)
    return launch(_module(walk, orders, frame.general), frame.count(walk.grid), _TEAM)


@lru_cache(maxsize=1024)
def _module(walk: Walk, orders: tuple[tuple[str, str], ...], general: bool) -> CudaModule:
    source, kernel = CudaSource(general, "operands", "tensor_cores", "many_rows"), walk.kernel
    products = range(len(kernel.products))
    source.line(f"__shared__ {_tile_type(kernel)} tile;")
    with walking(source, walk) as walked:
        source.line(f"{IN_REGISTER[kernel.dtype]} results[{len(products)}][SUMS];")
        for product, factors in enumerate(kernel.products):
            with source.block("if (threadIdx.x < SIDE)"):
                source.line(f"tile.starts.rows[threadIdx.x] = {walked.left_start(factors, 'threadIdx.x')};")
                source.line(f"tile.starts.columns[threadIdx.x] = {walked.right_start(factors, 'threadIdx.x')};")
            source.line("__syncthreads();")
            operands = _operands(source, kernel, walked, product, orders[product])
            arguments = ", ".join([f"results[{product}]", *operands, *walked.depths(factors)])
            source.line(
                f"tile.multiply({arguments});" if kernel.in_integers else f"multiply_floats(tile, {arguments});"
            )
            source.line("__syncthreads();")
        source.line("#pragma unroll 1")
        with source.block("for (int sum = 0; sum < SUMS; sum++)"):
            walked.finish("tile.row(sum)", "tile.column(sum)", [f"results[{product}][sum]" for product in products])
    return source.finish(_TEAM)


def _tile_type(kernel: ProductKernel) -> str:
    if kernel.in_integers:
        return "IntegerTile"
    dtype, *others = {ref.dtype for factors in kernel.products for ref in (factors.left, factors.right)}
    if not others and dtype in HALVES and kernel.dtype == FLOAT32:
        return f"HalfTile<{IN_MEMORY[dtype]}>"
    return f"FloatTile<{IN_REGISTER[kernel.dtype]}>"


def _operands(
    source: CudaSource, kernel: ProductKernel, walked: WalkedTile, product: int, orders: tuple[str, str]
) -> tuple[str, str]:
    def strided(ref: Ref, depth_axis: int, order: str) -> str:
        members = f"(const {IN_MEMORY[ref.dtype]}*){source.size(ref.base)}, {source.size(ref.strides[depth_axis])}"
        return f"StridedOperand<{IN_MEMORY[ref.dtype]}, {order}>{{{members}}}"

    left, right, *_ = kernel.products[product]
    if kernel.in_integers:
        return f"(const i32*){source.size(left.base)}", walked.blocks(product)
    if right.blocks is None:
        return strided(left, -1, orders[0]), strided(right, -2, orders[1])
    members = f"{walked.blocks(product)}, {source.size(right.strides[-2])}"
    return strided(left, -1, orders[0]), f"TransposedBlocks<{right.blocks.format.name}>{{{members}}}"
