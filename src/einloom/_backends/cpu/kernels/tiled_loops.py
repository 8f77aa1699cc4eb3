"""Elementwise loops in which some memory runs along the last axis and some along the one before, as in transposing.

The second kind is moved a square at a time, and transposed in registers, so that every access is a whole vector.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import BITS, Index, Val, dot, fitting, smaller
from einloom._backends.cpu.kernels.elements import IN_MEMORY, Pointer, encode_exact
from einloom._backends.cpu.kernels.packing import transposed
from einloom._backends.cpu.kernels.terms import Evaluation, cycles_per_element
from einloom._backends.cpu.kernels.tiles import CACHE_LINE, Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import LoopKernel
from einloom._compiler.lowering.terms import Load, Ref
from einloom._integers import ceil_div
from einloom._storage.dtypes import FLOAT32

_BLOCK = 64  # rows and columns in a unit of work
_CYCLES_TO_TRANSPOSE = 0.5  # an element


def demand(kernel: LoopKernel, _: Target, size: Resolve) -> Demand:
    *outer, rows, columns = kept = [size(extent) for extent in kernel.kept]
    units = math.prod(outer) * ceil_div(rows, _BLOCK) * ceil_div(columns, _BLOCK)
    return Demand(units, int(math.prod(kept) * (cycles_per_element(kernel.body) + _CYCLES_TO_TRANSPOSE)))


def generate(code: KernelCode, kernel: LoopKernel) -> None:
    *outer, rows, columns = code.sizes(kernel.kept)
    side = _side(kernel, code.target)
    for *entry, down, across in code.own_units([*outer, ceil_div(rows, _BLOCK), ceil_div(columns, _BLOCK)]):
        top, left = down * _BLOCK, across * _BLOCK
        block_rows, block_columns = smaller(rows - top, _BLOCK), smaller(columns - left, _BLOCK)
        for row, height in code.spans(block_rows, fitting([side, 1], rows)):
            for column, width in code.spans(block_columns, fitting([side, 1], columns)):
                corner = [*entry, top + row, left + column]
                if height == width == side:
                    _square(code, kernel, corner, side)
                else:
                    axis = len(corner) - (2 if height > 1 else 1)
                    edge = Evaluation(code, kernel.body, corner, axis, max(height, width), lambda _: None)
                    edge.store(kernel.body.stores)


def _side(kernel: LoopKernel, target: Target) -> int:
    shortest = min(size if isinstance(size, int) else _BLOCK for size in kernel.kept[-2:])
    return min(target.lanes(FLOAT32), 1 << shortest.bit_length() - 1)


def _runs_down(ref: Ref) -> bool:
    return ref.strides[-2] == 1 and ref.strides[-1] not in (0, 1)


def _square(code: KernelCode, kernel: LoopKernel, corner: Sequence[Index], side: int) -> None:
    """What runs down goes through a square on the stack, so that the body is written only once."""

    def in_memory(ref: Ref) -> Matrix:
        strides = code.sizes(ref.strides)
        return Matrix(code.pointer(ref).at(dot(corner, strides)), strides[-1], 1)

    def on_stack(ref: Ref) -> Matrix:
        address = code.allocate(f"[{side * side} x i{BITS[IN_MEMORY[ref.dtype]]}], align {CACHE_LINE}")
        return Matrix(Pointer(address, ref.dtype), side, 1)

    terms, stores = kernel.body
    loads = {n: term.source for n, term in enumerate(terms) if isinstance(term, Load) and _runs_down(term.source)}
    loaded = {number: on_stack(ref) for number, ref in loads.items()}
    stored = {store: on_stack(store.target) for store in stores if _runs_down(store.target)}
    for number, ref in loads.items():
        _transpose(in_memory(ref), loaded[number], side)
    for row in code.range(0, side):
        supplied: dict[int, Val] = {number: square.at(row).start.load(side) for number, square in loaded.items()}
        position = [*corner[:-2], corner[-2] + row, corner[-1]]
        evaluation = Evaluation(code, kernel.body, position, len(position) - 1, side, supplied.get)
        for store, square in stored.items():
            square.at(row).start.store_bits(encode_exact(evaluation.value(store.term), store.target.dtype))
        evaluation.store(store for store in stores if store not in stored)
    for store, square in stored.items():
        _transpose(square, in_memory(store.target), side)


def _transpose(source: Matrix, target: Matrix, side: int) -> None:
    lines = [source.at(line).start.load_bits(side) for line in range(side)]
    for line, bits in enumerate(transposed(lines)):
        target.at(line).start.store_bits(bits)
