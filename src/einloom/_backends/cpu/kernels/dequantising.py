"""Kernels that go over a quantised weight without multiplying: packing it into panels, and reading rows as floats."""

from __future__ import annotations

import math
import operator
from functools import reduce

from einloom._backends.cpu.kernels.blocks import EACH_BYTE, Block, QuantisedMatrix
from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import I32, I64, Code, Index, Val, dot, is_static, larger, select, smaller
from einloom._backends.cpu.kernels.packing import transposed
from einloom._backends.cpu.kernels.tiles import Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import DequantiseKernel, InterleaveKernel
from einloom._compiler.lowering.terms import Argument, Ref
from einloom._integers import ceil_div
from einloom._storage.block_panels import cells_of
from einloom._storage.block_table import SMALLEST_GROUP, WORD_BYTES
from einloom._storage.dtypes import BYTE, FLOAT32


def demand(kernel: DequantiseKernel, _: Target, size: Resolve) -> Demand:
    rows = math.prod(map(size, kernel.rows))
    return Demand(rows, rows * kernel.depth * 2)


def generate(code: KernelCode, kernel: DequantiseKernel) -> None:
    weights, indexed = QuantisedMatrix(code, kernel.source), kernel.indexed
    block = weights.format.block
    for position in code.own_units(code.sizes(kernel.rows)):
        start = dot(position, code.sizes(kernel.source.strides))
        if indexed is not None:
            index = code.pointer(indexed.indices).at(dot(position, code.sizes(indexed.indices.strides))).load()
            clamped = larger(smaller(index.resized(I64), code.size(indexed.extent) - 1), 0)
            start = start + clamped * code.size(indexed.stride)
        target = code.pointer(kernel.target).at(dot(position, code.sizes(kernel.target.strides)))
        for first in code.range(0, kernel.depth, block):
            stored = weights.block_at(start + first)
            for within in code.range(0, block, SMALLEST_GROUP):
                target.at(first + within).store(stored.weights(within, SMALLEST_GROUP))


def dequantise_outputs(
    code: Code, weights: QuantisedMatrix, first: Index, stride: Index, outputs: Index, count: int, target: Matrix
) -> None:
    """For each of some outputs, `stride` apart from the position `first` on, a row of `count` weights of one group.

    Neighbours that fill a vector of their panel are decoded together.
    """
    lanes, position = code.target.lanes(FLOAT32), first % weights.format.block
    starts_a_vector = (code.index(weights.block_at(first).lane) % lanes).equals(0)
    together = select(starts_a_vector, outputs // lanes * lanes, 0) if is_static(stride, weights.depth) else 0
    for output in code.range(0, together, lanes):
        vector = weights.block_at(first + output * stride)._replace(lanes=lanes)
        code.outline(_dequantise_vector, vector, position, count, target.at(output))
    for output in code.range(together, outputs):
        target.at(output).start.store(weights.block_at(first + output * stride).weights(position, count))


def _dequantise_vector(code: Code, outputs: Block, position: Index, count: int, target: Matrix) -> None:
    across = outputs.weights_across(position, count)
    for column in range(0, count, outputs.lanes):
        for row, weights in enumerate(transposed(across[column : column + outputs.lanes])):
            target.at(row, column).start.store(weights)


def interleaving_demand(kernel: InterleaveKernel, target: Target, size: Resolve) -> Demand:
    outputs = size(kernel.outputs)
    return Demand(ceil_div(outputs, target.block_panel_width), outputs * size(kernel.blocks) * kernel.format.bytes)


def generate_interleaving(code: KernelCode, kernel: InterleaveKernel) -> None:
    """Spare lanes repeat the last output."""
    format_, width = kernel.format, code.target.block_panel_width
    outputs, blocks = code.size(kernel.outputs), code.size(kernel.blocks)
    rows, panels = [code.pointer(Ref(Argument(number), 0, BYTE, ())) for number in range(2)]
    cells = [
        (byte, x.size, x.transposed) for x in cells_of(format_).values() for byte in range(x.start, x.stop, x.size)
    ]
    for (panel,) in code.own_units([ceil_div(outputs, width)]):
        for block in code.range(0, blocks):
            target = panels.at((panel * blocks + block) * (width * format_.bytes))
            for lane in code.range(0, width):
                source = rows.at((smaller(panel * width + lane, outputs - 1) * blocks + block) * format_.bytes)
                for byte, size, _ in cells:
                    cell = code.load(source.at(byte).address, f"i{8 * size}")
                    target.at(byte * width + lane * size).store_bits(cell)
            for words in [target.at(byte * width) for byte, _, has_bits_moved in cells if has_bits_moved]:
                code.store(_transposed(code.load(words.address, I32, width)), words.address)


def _transposed(word: Val) -> Val:
    """Bit `i` moves to bit `i // 4` of byte `i % 4`. The multiplication puts each bit of a nibble into its own byte."""
    nibbles = [word.shift_in_zeros(WORD_BYTES * number) & 15 for number in range(8)]
    spread: Val = reduce(operator.or_, [(nibble * 0x204081 & EACH_BYTE) << i for i, nibble in enumerate(nibbles)])
    return spread
