"""Attention that never stores the score matrix: blocks of rows meet blocks of keys, with a running softmax."""

from __future__ import annotations

import math

from einloom._backends.cpu.kernels.attention_blocks import RowBlock, block_height, block_scratch
from einloom._backends.cpu.kernels.attention_decoding import FewRows, few_rows, rows_together
from einloom._backends.cpu.kernels.attention_operands import KEY_BLOCK
from einloom._backends.cpu.kernels.attention_rescoring import rescoring_work
from einloom._backends.cpu.kernels.attention_scores import finish, shift_for
from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import Condition, Index, Val, Variable, larger, product
from einloom._backends.cpu.kernels.functions import exp_of_negative, fma, rough_exp2
from einloom._backends.cpu.kernels.packing import pack_rows
from einloom._backends.cpu.kernels.pairs import rounded_into_words
from einloom._backends.cpu.kernels.tiles import Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.attention_kernels import AttentionKernel
from einloom._integers import ceil_div
from einloom._storage.dtypes import BFLOAT16, BOOL

_WIDEST_IN_PAIRS = 256


def demand(kernel: AttentionKernel, target: Target, size: Resolve) -> Demand:
    entries, rows = math.prod(map(size, kernel.shared)), math.prod(map(size, kernel.rows))
    if _takes_few_rows(kernel, target, rows):
        units_per_entry = ceil_div(rows, rows_together(kernel, target)) * kernel.parts
    else:
        units_per_entry = ceil_div(rows, block_height(kernel, target))
    # The added constants stand for the fixed cost of each loop.
    pairs = (rows + 2) * (size(kernel.keys) + 8)
    work_per_pair = size(kernel.dim) + size(kernel.value_dim) + 32 + rescoring_work(kernel)
    cost = entries * pairs * work_per_pair // 8
    return Demand(entries * units_per_entry, cost, block_scratch(kernel, target, size, buffers=6))


def generate(code: KernelCode, kernel: AttentionKernel) -> None:
    """The number of rows may be dynamic, so the kernel holds a path for few rows and one for many."""
    shared, rows = code.sizes(kernel.shared), product(code.sizes(kernel.rows))
    tiled = _InPairs(code, kernel) if _suits_pairs(kernel, code.target) else _Tiled(code, kernel)
    direct = FewRows(code, kernel)
    for few in code.branches(_takes_few_rows(kernel, code.target, rows)):
        if few:
            grid = [*shared, ceil_div(rows, direct.height), kernel.parts]
            for *entry, block, part in code.own_units(grid):
                direct.attend(entry, block * direct.height, part)
        else:
            blocks = ceil_div(rows, tiled.height)
            for *entry, block in code.own_units([*shared, blocks]):
                # The last rows see the most keys; doing them first leaves short tasks for the end.
                tiled.attend(entry, (blocks - 1 - block) * tiled.height)


def _takes_few_rows(kernel: AttentionKernel, target: Target, rows: Index) -> Condition:
    """Texts of any length that attend to themselves take one path, so that a token's bits ignore what follows it."""
    if kernel.rows[0] == kernel.keys and not isinstance(kernel.keys, int):
        return False
    return rows <= few_rows(target, kernel.dtype)


def _suits_pairs(kernel: AttentionKernel, target: Target) -> bool:
    return (
        kernel.rounds_weights
        and target.multiplies_bfloat16
        and all(ref.dtype == BFLOAT16 for ref in (kernel.q, kernel.k, kernel.v))
        and kernel.k.strides[-1] == kernel.v.strides[-1] == 1
        and isinstance(kernel.value_dim, int)
        and 0 < kernel.value_dim <= _WIDEST_IN_PAIRS
        and kernel.scoring.only_scales
        and kernel.score is None
        and 0 < kernel.scoring.scale < math.inf
        and (kernel.bias is None or kernel.bias.dtype == BOOL)
    )


class _Tiled(RowBlock):
    """For each row it keeps the largest score so far (the peak), and relative to that the sum of the weights (the mass)
    and the weighted sum of the values.
    """

    def __init__(self, code: KernelCode, kernel: AttentionKernel) -> None:
        super().__init__(code, kernel)
        self._sums = self.matrix(self.value_dim)
        self._peaks, self._masses = code.scratch(self.dtype, self.height), code.scratch(self.dtype, self.height)
        self._step = min(self.height, code.target.tile_vectors * self.lanes)  # enough vectors to hide latencies

    def attend(self, entry: list[Index], first: Index) -> None:
        self.begin(entry, first, upcoming=first - self.height)
        self._reset_softmax()
        values = self.by_keys(self.kernel.v, entry)
        for start, count in self.key_blocks():
            for lane in self.code.range(0, self.height, self._step):
                self._update_softmax(lane, count)
            self._add_values(values.at(start), count)
        self._store_results()

    def _reset_softmax(self) -> None:
        sinks = self.kernel.sinks
        if sinks is None:
            self._peaks.store(self.number(-math.inf, self.height))
        else:
            for lane in self.code.range(0, self.height):
                self._peaks.at(lane).store(self.peak_of_sink(sinks, self.position(lane)))
        self._masses.store(self.number(0 if sinks is None else 1, self.height))
        for place in self.vectors(self._sums, self.value_dim + self.tile):
            place.store(self.number(0, self.lanes))

    def _store_results(self) -> None:
        code, kernel = self.code, self.kernel
        factors, logsumexps = self._masses, self._peaks  # each takes the place of what it is made from
        for lane in code.range(0, self.height, self.lanes):
            peaks, masses = self._peaks.at(lane), self._masses.at(lane)
            factor, logsumexp = finish(peaks.load(self.lanes), masses.load(self.lanes))
            masses.store(factor)
            peaks.store(logsumexp)
        self.scatter(self._sums, factors, kernel.output, self.value_dim)
        if kernel.logsumexp is not None:
            for lane in code.range(0, self.count):
                self.locate(kernel.logsumexp, self.position(lane)).store(logsumexps.at(lane).load())

    def _update_softmax(self, lane: Index, count: Index) -> None:
        """Turn the block's scores into weights, and rescale what earlier blocks gave to the new maximum."""
        code, lanes = self.code, self._step
        before = self._peaks.at(lane).load(lanes)
        highest = Variable(self.number(-math.inf, lanes))
        for key in code.range(0, count):
            highest.set(larger(self.scores.at(key, lane).start.load(lanes), highest.get()))
        peak = larger(self._scaled(highest.get()), before)
        mass = self._weigh(lane, count, shift_for(peak))
        decay = exp_of_negative(before - shift_for(peak))
        self._peaks.at(lane).store(peak)
        self._masses.at(lane).store(fma(self._masses.at(lane).load(lanes), decay, mass))
        for feature in code.range(0, self.value_dim):
            place = self._sums.at(feature, lane).start
            place.store(place.load(lanes) * decay)

    def _scaled(self, scores: Val) -> Val:
        return scores

    def _weigh(self, lane: Index, count: Index, shift: Val) -> Val:
        """Turn scores into weights, and give their sum."""
        mass = Variable(self.number(0, self._step))
        for key in self.code.range(0, count):
            place = self.scores.at(key, lane).start
            weights = exp_of_negative(place.load(self._step) - shift)
            place.store(weights)
            mass.set(mass.get() + weights)
        return mass.get()

    def _add_values(self, values: Matrix, count: Index) -> None:
        self.multiply(values.transposed, self.value_dim, count, self.scores, self._sums, add=True)


class _InPairs(_Tiled):
    """Both products in bfloat16. The scale waits for the softmax, so that the queries stay exact."""

    def __init__(self, code: KernelCode, kernel: AttentionKernel) -> None:
        super().__init__(code, kernel)
        self.queries = self.queries._replace(start=self.queries.start._replace(dtype=BFLOAT16))
        self._weights = Matrix(code.scratch(BFLOAT16, KEY_BLOCK * self.height), self.height, 1)
        self._values = code.scratch(BFLOAT16, KEY_BLOCK * self.value_dim)

    def _scaled(self, scores: Val) -> Val:
        return scores * self.kernel.scoring.scale

    def _weigh(self, lane: Index, count: Index, shift: Val) -> Val:
        mass, lanes = Variable(self.number(0, self._step)), self.lanes
        self.scores.at(count, lane).start.store(self.number(-math.inf, self._step))  # completes an odd count's pair
        for key in self.code.range(0, count, 2):
            scores = [self.scores.at(key + i, lane).start.load(self._step) for i in range(2)]
            first, second = [rough_exp2((self._scaled(x) - shift) * math.log2(math.e)) for x in scores]
            mass.set(mass.get() + (first + second))
            for offset in range(0, self._step, lanes):
                one_vector = range(offset, offset + lanes)
                words = rounded_into_words(first.shuffle(one_vector), second.shuffle(one_vector))
                self._weights.at(key, 2 * (lane + offset)).start.store_bits(words)
        return mass.get()

    def _add_values(self, values: Matrix, count: Index) -> None:
        width = self.value_dim
        assert isinstance(width, int)
        pack_rows(self.code, self._values, width, 0, values, count, width)
        self.multiply(Matrix(self._values, 2, width), width, count, self._weights, self._sums, add=True)
