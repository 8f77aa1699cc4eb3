"""Elementwise loops in which some memory runs along the last axis and some along the one before, as in transposing.

The second kind is moved a square at a time, and transposed in registers, so that every access is a whole vector.
If that axis is short, as for the three colours of a pixel, a tile has all of it, and is moved as one long vector.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import BITS, Index, Val, dot, fitting, is_static, smaller
from einloom._backends.cpu.kernels.elements import IN_MEMORY, Pointer, encode_exact
from einloom._backends.cpu.kernels.packing import transposed
from einloom._backends.cpu.kernels.terms import Evaluation, cycles_per_element
from einloom._backends.cpu.kernels.tiles import CACHE_LINE, Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import LoopKernel
from einloom._compiler.lowering.terms import Load, Ref
from einloom._integers import ceil_div
from einloom._storage.dtypes import FLOAT32

_SHORT = 16
_BLOCK = 64  # rows and columns in a unit of work
_CYCLES_TO_TRANSPOSE = 0.5  # an element


def demand(kernel: LoopKernel, _: Target, size: Resolve) -> Demand:
    *outer, rows, columns = kept = [size(extent) for extent in kernel.kept]
    units = math.prod(outer) * ceil_div(rows, _BLOCK) * ceil_div(columns, _BLOCK)
    return Demand(units, int(math.prod(kept) * (cycles_per_element(kernel.body) + _CYCLES_TO_TRANSPOSE)))


def generate(code: KernelCode, kernel: LoopKernel) -> None:
    *outer, rows, columns = code.sizes(kernel.kept)
    tall, wide = _tile_shape(kernel, code.target)
    for *entry, down, across in code.own_units([*outer, ceil_div(rows, _BLOCK), ceil_div(columns, _BLOCK)]):
        top, left = down * _BLOCK, across * _BLOCK
        block_rows = rows if is_static(rows, tall) else smaller(rows - top, _BLOCK)
        for row, height in code.spans(block_rows, fitting([tall, 1], rows)):
            for column, width in code.spans(smaller(columns - left, _BLOCK), fitting([wide, 1], columns)):
                corner = [*entry, top + row, left + column]
                if (height, width) == (tall, wide):
                    _tile(code, kernel, corner, tall, wide)
                else:
                    _edge(code, kernel, corner, height, width)


def _tile_shape(kernel: LoopKernel, target: Target) -> tuple[int, int]:
    rows, columns = (size if isinstance(size, int) else _BLOCK for size in kernel.kept[-2:])
    width = min(target.lanes(FLOAT32), _power_of_two_below(columns))
    refs = [*kernel.body.loads(), *(store.target for store in kernel.body.stores)]
    if rows < _SHORT and any(ref.strides[-2:] == (1, rows) for ref in refs):
        return rows, width
    side = min(width, _power_of_two_below(rows))
    return side, side


def _power_of_two_below(number: int) -> int:
    return 1 << number.bit_length() - 1


def _edge(code: KernelCode, kernel: LoopKernel, corner: Sequence[Index], height: int, width: int) -> None:
    """A single row or column."""
    for row in code.range(0, height):
        position = [*corner[:-2], corner[-2] + row, corner[-1]]
        Evaluation(code, kernel.body, position, len(corner) - 1, width, lambda _: None).store(kernel.body.stores)


def _tile(code: KernelCode, kernel: LoopKernel, corner: Sequence[Index], height: int, width: int) -> None:
    """What runs down goes through a tile on the stack, so that the body is written only once."""

    def runs_down(ref: Ref) -> bool:
        down, across = ref.strides[-2:]
        return down == 1 and across not in (0, 1) and height in (width, across)

    def in_memory(ref: Ref) -> Matrix:
        strides = code.sizes(ref.strides)
        return Matrix(code.pointer(ref).at(dot(corner, strides)), strides[-1], 1)

    def on_stack(ref: Ref) -> Matrix:
        address = code.allocate(f"[{height * width} x i{BITS[IN_MEMORY[ref.dtype]]}], align {CACHE_LINE}")
        return Matrix(Pointer(address, ref.dtype), width, 1)

    terms, stores = kernel.body
    loads = {n: term.source for n, term in enumerate(terms) if isinstance(term, Load) and runs_down(term.source)}
    loaded = {number: on_stack(ref) for number, ref in loads.items()}
    stored = {store: on_stack(store.target) for store in stores if runs_down(store.target)}
    for number, ref in loads.items():
        _transpose(in_memory(ref), loaded[number], width, height)
    for row in code.range(0, height):
        supplied: dict[int, Val] = {number: tile.at(row).start.load(width) for number, tile in loaded.items()}
        position = [*corner[:-2], corner[-2] + row, corner[-1]]
        evaluation = Evaluation(code, kernel.body, position, len(position) - 1, width, supplied.get)
        for store, tile in stored.items():
            tile.at(row).start.store_bits(encode_exact(evaluation.value(store.term), store.target.dtype))
        evaluation.store(store for store in stores if store not in stored)
    for store, tile in stored.items():
        _transpose(tile, in_memory(store.target), height, width)


def _transpose(source: Matrix, target: Matrix, lines: int, length: int) -> None:
    """Of the source. Unless they are square, neither matrix has gaps."""
    if lines != length:
        picks = [line * length + place for place in range(length) for line in range(lines)]
        target.start.store_bits(source.start.load_bits(lines * length).shuffle(picks))
        return
    for line, bits in enumerate(transposed([source.at(line).start.load_bits(length) for line in range(lines)])):
        target.at(line).start.store_bits(bits)
