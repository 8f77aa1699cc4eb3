"""A user's score function inside the attention kernels, through the evaluator of terms.

It is only ever evaluated at pairs that exist, so its reads by query and by key stay in bounds. Indices are clamped.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from einloom._backends.cpu.kernels.attention_operands import KEY_BLOCK, Addressing
from einloom._backends.cpu.kernels.calling import KernelCode, scratch_bytes
from einloom._backends.cpu.kernels.code import Index, Val, larger, smaller
from einloom._backends.cpu.kernels.elements import Pointer, decode
from einloom._backends.cpu.kernels.terms import Evaluation, cycles_per_element
from einloom._backends.cpu.kernels.tiles import Matrix
from einloom._compiler.lowering.attention_kernels import COTANGENT_TERM, SCORE_TERM, AttentionKernel, ScoreRead
from einloom._compiler.lowering.terms import Ref
from einloom._storage.dtypes import INT64


def rescoring_work(kernel: AttentionKernel) -> int:
    """For each pair, in the unit of one feature of a product."""
    return 0 if kernel.score is None else int(8 * cycles_per_element(kernel.score.body))


def rescoring_scratch(kernel: AttentionKernel, height: int) -> int:
    if kernel.score is None:
        return 0
    per_row = scratch_bytes(INT64, *[height] * (2 * len(kernel.score.reads)))
    return per_row + scratch_bytes(kernel.dtype, KEY_BLOCK * height)


class _Pairs(Addressing):
    """The terms for one vector of pairs, all in one entry. `near` gives their reads by query and by key."""

    def __init__(
        self,
        owner: Addressing,
        entry: list[Index],
        score: Val,
        near: Callable[[ScoreRead], Val],
        cotangent: Val | None = None,
    ) -> None:
        super().__init__(owner.code, owner.kernel)
        assert self.kernel.score is not None
        self._entry, self._near = entry, near
        self._given = {SCORE_TERM: score, COTANGENT_TERM: cotangent}
        self._reads = {read.element: read for read in self.kernel.score.reads}
        self.value = Evaluation(self.code, self.kernel.score.body, (), 0, score.lanes, self._supplied).value

    def _supplied(self, term: int) -> Val | None:
        if term not in self._reads:
            return self._given.get(term)
        read = self._reads[term]
        if read.side != "table":
            return self._near(read)
        bits = [place.load_bits() for place in self.places(read, read.source)]
        return decode(self.code.vector(bits), read.source.dtype)

    def places(self, read: ScoreRead, table: Ref) -> list[Pointer]:
        """Of each lane's entry, in a table or in its gradient."""
        assert read.place is not None
        indices = larger(smaller(self.value(read.place), self.code.size(read.entries) - 1), 0)
        start, offsets = self.locate(table, self._entry), indices * self.last_stride(table)
        return [start.at(offsets.lane(lane)) for lane in range(indices.lanes)]


class RowRescoring(Addressing):
    """For one query, with vectors along the keys."""

    def apply(self, scores: Pointer, entry: list[Index], position: list[Index], start: Index, count: Index) -> None:
        assert self.kernel.score is not None
        for key, width in self.code.spans(count, [self.lanes, 1]):

            def near(read: ScoreRead, key: Index = key, width: int = width) -> Val:
                if read.side == "query":
                    return self.locate(read.source, position).load()
                return self.locate(read.source, [*entry, start + key]).load(width, self.last_stride(read.source))

            place = scores.at(key)
            place.store(_Pairs(self, entry, place.load(width), near).value(self.kernel.score.result))


class BlockRescoring(Addressing):
    """For a block of rows, which are the lanes of `[keys, height]` scores. Spare lanes repeat the last row.

    In the backward kernel a task has a whole entry, and so the gradient of a learnt read is its own to add to.
    """

    def __init__(self, code: KernelCode, kernel: AttentionKernel, height: int) -> None:
        super().__init__(code, kernel)
        assert kernel.score is not None
        self._score, self._height = kernel.score, height
        by_query = [read for read in kernel.score.reads if read.side == "query"]
        self._of_rows = {read: code.scratch(read.source.dtype, height) for read in by_query}
        self._row_sums = {read: code.scratch(self.dtype, height) for read in by_query if read.gradient is not None}
        self._unchanged = None  # the scores as they came, which the slopes may need
        if kernel.gradients is not None and not kernel.score.passes_cotangents_on:
            self._unchanged = Matrix(code.scratch(self.dtype, KEY_BLOCK * height), height, 1)

    def begin(self, entry: list[Index], position_of: Callable[[Index], list[Index]]) -> None:
        self._entry = entry
        for lane in self.code.range(0, self._height):
            position = position_of(lane)
            for read, elements in self._of_rows.items():
                elements.at(lane).store_bits(self.locate(read.source, position).load_bits())
        for sums in self._row_sums.values():
            sums.store(self.number(0, self._height))

    def _pairs(self, score: Val, key: Index, lane: Index, cotangent: Val | None = None) -> _Pairs:
        def near(read: ScoreRead) -> Val:
            if read.side == "query":
                return self._of_rows[read].at(lane).load(self.lanes)
            return self.locate(read.source, [*self._entry, key]).load()

        return _Pairs(self, self._entry, score, near, cotangent)

    def apply(self, scores: Matrix, start: Index, count: Index) -> None:
        """To the scores of `count` keys from `start` on."""
        for key in self.code.range(0, count):
            for lane in self.code.range(0, self._height, self.lanes):
                place = scores.at(key, lane).start
                score = place.load(self.lanes)
                if self._unchanged is not None:
                    self._unchanged.at(key, lane).start.store(score)
                place.store(self._pairs(score, start + key, lane).value(self._score.result))

    def clear_gradients(self, entry: list[Index]) -> None:
        for read in self._score.learnt:
            if read.side != "query":
                assert read.gradient is not None
                for place in self.code.range(0, self.keys if read.side == "key" else self.code.size(read.entries)):
                    self.locate(read.gradient, [*entry, place]).store(self.number(0))

    def pull(self, cotangent: Val, start: Index, key: Index, lane: Index) -> Val:
        """The cotangent of a vector of scores as they came. Those of the learnt reads are added up."""
        if self._unchanged is None:
            return cotangent
        pairs = self._pairs(self._unchanged.at(key, lane).start.load(self.lanes), start + key, lane, cotangent)
        for read in self._score.learnt:
            assert read.cotangent is not None and read.gradient is not None
            terms = pairs.value(read.cotangent)
            if read.side == "query":
                _add_to(self._row_sums[read].at(lane), terms)
            elif read.side == "key":
                _add_to(self.locate(read.gradient, [*self._entry, start + key]), terms.fold(operator.add))
            else:
                for own, place in enumerate(pairs.places(read, read.gradient)):
                    _add_to(place, terms.lane(own))
        assert self._score.of_score is not None
        return pairs.value(self._score.of_score)

    def store_gradients(self, position_of: Callable[[Index], list[Index]], rows: Index) -> None:
        """Those by query, once the block has met all its keys."""
        for read, sums in self._row_sums.items():
            assert read.gradient is not None
            for lane in self.code.range(0, rows):
                self.locate(read.gradient, position_of(lane)).store(sums.at(lane).load())


def _add_to(place: Pointer, terms: Val) -> None:
    place.store(place.load(terms.lanes) + terms)
