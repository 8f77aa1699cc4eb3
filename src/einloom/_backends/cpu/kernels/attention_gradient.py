"""Attention's backward pass, which rebuilds each block of weights from the saved logsumexp.

A task owns whole heads of K and V, so their gradients add up in a fixed order and without atomics. Where heads are
few, each is there several times, and these parts take the blocks of rows in turn.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from einloom._backends.cpu.kernels.attention_blocks import RowBlock, block_scratch
from einloom._backends.cpu.kernels.attention_operands import KEY_BLOCK
from einloom._backends.cpu.kernels.attention_rescoring import rescoring_work
from einloom._backends.cpu.kernels.attention_scores import slope
from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import Index, Variable, product, select, smaller
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.functions import FUNCTIONS, exp_of_negative, fma
from einloom._backends.cpu.kernels.packing import pack_matrix
from einloom._backends.cpu.kernels.tiles import Matrix, Tile
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.attention_kernels import AttentionKernel
from einloom._integers import ceil_div

_BLOCKS_IN_A_TURN = 4  # neighbours see much the same keys


def demand(kernel: AttentionKernel, target: Target, size: Resolve) -> Demand:
    entries, rows = math.prod(map(size, kernel.shared)), math.prod(map(size, kernel.rows))
    # The added constants stand for the fixed cost of each loop.
    pairs = (rows + 8) * (size(kernel.keys) + 8)
    work_per_pair = size(kernel.dim) + size(kernel.value_dim) + 32 + rescoring_work(kernel)
    cost = entries * pairs * work_per_pair // 4
    return Demand(entries * kernel.parts, cost, block_scratch(kernel, target, size, buffers=11))


def generate(code: KernelCode, kernel: AttentionKernel) -> None:
    shared, backward = code.sizes(kernel.shared), _Backward(code, kernel)
    for *entry, part in code.own_units([*shared, kernel.parts]):
        backward.run(entry, part)


class _Backward(RowBlock):
    """`of_x` is the cotangent of x, and the seeds are the output's. A row's drift is its seed times its output."""

    def __init__(self, code: KernelCode, kernel: AttentionKernel) -> None:
        super().__init__(code, kernel)
        assert kernel.gradients is not None and kernel.logsumexp is not None
        self._cotangent, self._dq, self._dk, self._dv = kernel.gradients
        self._logsumexp = kernel.logsumexp
        self._seeds, self._outputs = self.matrix(self.value_dim), self.matrix(self.value_dim)
        self._of_queries, self._of_scores = self.matrix(self.dim), self.matrix(KEY_BLOCK)
        self._slopes = None if kernel.scoring.only_scales else self.matrix(KEY_BLOCK)
        self._query_rows, self._seed_rows = [
            code.scratch(self.dtype, ceil_div(features, self.width) * self.width * self.height)
            for features in (self.dim, self.value_dim)
        ]
        self._shifts, self._drifts = code.scratch(self.dtype, self.height), code.scratch(self.dtype, self.height)
        self._tile_sums = Matrix(code.scratch(self.dtype, self.tile * self.width), self.width, 1)

    def run(self, entry: list[Index], part: Index) -> None:
        kernel = self.kernel
        own = [*entry, part] if kernel.parts > 1 else entry
        of_keys, of_values = self.by_keys(self._dk, own), self.by_keys(self._dv, own)
        self._clear(of_keys, self.dim)
        self._clear(of_values, self.value_dim)
        if self.rescoring is not None:
            self.rescoring.clear_gradients(entry)
        keys, values = self.by_keys(kernel.k, entry), self.by_keys(kernel.v, entry)
        for first in self._row_blocks_while_wanted(part):
            self.begin(entry, first, upcoming=first + self.height)
            self._prepare()
            for start, count in self.key_blocks():
                self.multiply(values.at(start), count, self.value_dim, self._seeds, self._of_scores, add=False)
                self._through_softmax(start, count)
                self.multiply(keys.at(start).transposed, self.dim, count, self._of_scores, self._of_queries, add=True)
                self._add_over_rows(self.scores, count, self._seed_rows, self.value_dim, of_values.at(start))
                self._add_over_rows(self._of_scores, count, self._query_rows, self.dim, of_keys.at(start))
            self.scatter(self._of_queries, None, self._dq, self.dim)
            if self.rescoring is not None:
                self.rescoring.store_gradients(self.position, self.count)

    def shape_scores(self, count: Index) -> None:
        """Also notes their slopes, since a bias is added next."""
        super().shape_scores(count)
        assert self._slopes is not None
        for offset in self.code.range(0, count * self.height, self.lanes):
            scores = self.scores.start.at(offset).load(self.lanes)
            self._slopes.start.at(offset).store(slope(self.kernel.scoring, scores))

    def _clear(self, gradient: Matrix, features: Index) -> None:
        for key in self.code.range(0, self.keys):
            for feature, width in self.code.spans(features, [self.lanes, 1]):
                gradient.at(key, feature).start.store(self.number(0, width), gradient.column_stride)

    def _row_blocks_while_wanted(self, part: Index) -> Iterator[Index]:
        """A whole head is a long task, so an interrupt is heeded between its blocks."""
        code, rows = self.code, product(self.code.sizes(self.kernel.rows))
        turn = _BLOCKS_IN_A_TURN * self.height
        for top in code.range(part * turn, rows, self.kernel.parts * turn):
            for first in code.range(top, smaller(top + turn, rows), self.height):
                for _ in code.when(code.is_wanted()):
                    yield first

    def _prepare(self) -> None:
        """All that depends on the block's rows alone."""
        code, lanes = self.code, self.lanes
        self.gather(self._cotangent, self._seeds, self.value_dim)
        self.gather(self.kernel.output, self._outputs, self.value_dim)
        for lane in code.range(0, self.height):
            self._shifts.at(lane).store(self.locate(self._logsumexp, self.position(lane)).load())
        for lane in code.range(0, self.height, lanes):
            drift = Variable(self.number(0, lanes))
            for feature in code.range(0, self.value_dim):
                seed, output = [matrix.at(feature, lane).start.load(lanes) for matrix in (self._seeds, self._outputs)]
                drift.set(fma(seed, output, drift.get()))
            self._drifts.at(lane).store(drift.get())
        for place in self.vectors(self._of_queries, self.dim + self.tile):
            place.store(self.number(0, lanes))
        self._pack_by_rows(self.queries, self._query_rows, self.dim)
        self._pack_by_rows(self._seeds, self._seed_rows, self.value_dim)

    def _pack_by_rows(self, source: Matrix, panels: Pointer, features: Index) -> None:
        pack_matrix(self.code, panels, self.width, source.transposed, self.height, features, self.width * self.height)

    def _through_softmax(self, start: Index, count: Index) -> None:
        """Scores become weights, and the weights' cotangents become those of the scaled products."""
        lanes = self.lanes
        for key in self.code.range(0, count):
            for lane in self.code.range(0, self.height, lanes):
                scores, cotangents = self.scores.at(key, lane).start, self._of_scores.at(key, lane).start
                weights = exp_of_negative(scores.load(lanes) - self._shifts.at(lane).load(lanes))
                scores.store(weights)
                change = cotangents.load(lanes) - self._drifts.at(lane).load(lanes)
                slopes = None if self._slopes is None else self._slopes.at(key, lane).start.load(lanes)
                if self.rescoring is None:
                    change = change if slopes is None else change * slopes
                    cotangents.store(select(weights.equals(0), 0, weights * change))
                else:
                    pulled = self.rescoring.pull(select(weights.equals(0), 0, weights * change), start, key, lane)
                    cotangents.store(pulled if slopes is None else FUNCTIONS["scale"](pulled, slopes))

    def _add_over_rows(self, per_pair: Matrix, count: Index, panels: Pointer, features: Index, result: Matrix) -> None:
        """`result[:count, :features] += per_pair[:count] @ panels`, summing over the block's rows."""
        code, sums = self.code, self._tile_sums
        for key, valid in code.blocks(0, count, self.tile):
            for first, columns in code.blocks(0, features, self.width):
                panel = panels.at(first * self.height)
                left = per_pair.at(key)
                tile = Tile(left, self.tile, self.tile, [panel], self.width, self.count, sums, accumulate=False)
                tile.multiply(code)
                for row in code.range(0, valid):
                    for column, width in code.spans(columns, [self.width, 1]):
                        place, stride = result.at(key + row, first + column).start, result.column_stride
                        place.store(place.load(width, stride) + sums.at(row, column).start.load(width), stride)
