"""Attention that reads pages in place, and gives a row the same bits whichever rows are beside it.

A sequence's keys are cut into parts at fixed positions. Each part gives a row a partial result of its own: the
weighted values, the largest score (the peak) and the sum of the weights (the mass). These are folded together in order,
starting from the sink. A part that lies outside a row's window is skipped.

Many tokens give enough tasks, so one task takes a row through all its parts. With few, tasks share out the parts, and
a second kernel folds them. Vectors run along the keys and then along the features, never across rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from einloom._backends.cpu.kernels.attention_scores import finish, peak_of_sink, shift_for
from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import (
    Condition,
    Index,
    Val,
    Variable,
    dot,
    larger,
    select,
    smaller,
)
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, widened
from einloom._backends.cpu.kernels.functions import exp_of_negative, fma
from einloom._backends.cpu.kernels.paged_parts import PART, KeySpan, PartPages, add_values, find_peak, score, weigh
from einloom._backends.cpu.kernels.paged_walks import PageWalk, add_pages, gains_by_walking, score_pages
from einloom._backends.cpu.kernels.runs import equal_runs, rows_of_tile
from einloom._backends.cpu.kernels.tiles import CACHE_LINE
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.attention_kernels import PAGED_PARTIALS, PagedAttentionKernel
from einloom._compiler.lowering.terms import Ref
from einloom._integers import ceil_div, round_up
from einloom._ops.paged import PAGE
from einloom._storage.dtypes import INT64

_FEW_TOKENS = 32
_BLOCK_ROWS = 48  # that visit a part while it is in the cache


def _parts_of_a_token(kernel: PagedAttentionKernel, columns: Any) -> Any:
    """The most that one token can see."""
    of_table = ceil_div(columns, PART // PAGE)
    return of_table if kernel.window is None else smaller(of_table, ceil_div(kernel.window - 1, PART) + 1)


def _shares_parts(kernel: PagedAttentionKernel, tokens: Index, columns: Index) -> Condition:
    have_room: Condition = tokens * _parts_of_a_token(kernel, columns) <= PAGED_PARTIALS
    return (tokens <= _FEW_TOKENS) & have_room


def _block_tokens(kernel: PagedAttentionKernel) -> int:
    return max(_BLOCK_ROWS // kernel.group, 1)


def _partial_stride(kernel: PagedAttentionKernel) -> int:
    """In scratch memory, where each row starts on a cache line."""
    return round_up(kernel.dim + 2, CACHE_LINE // kernel.dtype.itemsize)


def _scratch_parts(kernel: PagedAttentionKernel, target: Target) -> list[int]:
    """Elements for a block's queries and running results, for a tile's or a walk's scores, and for partial results."""
    rows, tile, stride = _block_tokens(kernel) * kernel.group, target.tile_rows, _partial_stride(kernel)
    return [rows * kernel.dim, rows * stride, max(rows, tile) * PART, tile * stride]


def demand(kernel: PagedAttentionKernel, target: Target, size: Resolve) -> Demand:
    tokens, heads, columns = size(kernel.tokens), size(kernel.heads), size(kernel.columns)
    scratch = scratch_bytes(kernel.dtype, *_scratch_parts(kernel, target))
    scratch += scratch_bytes(INT64, PART // PAGE, PART // PAGE, target.tile_rows, target.tile_rows)
    parts, shares = _parts_of_a_token(kernel, columns), _shares_parts(kernel, tokens, columns)
    if kernel.only_folds:
        rows = tokens * heads * kernel.group if shares else 0
        return Demand(rows, rows * parts * (kernel.dim // 8 + 32), scratch)
    # The lengths are data, so this takes the tables as full. The added rows stand for reading the pages.
    rows = tokens * kernel.group + 2 * size(kernel.sequences)
    keys = min(columns * PAGE, kernel.window or columns * PAGE)
    cost = heads * rows * keys * (2 * kernel.dim + 32) // 16
    return Demand(tokens * heads * (parts if shares else 1), cost, scratch)


def generate(code: KernelCode, kernel: PagedAttentionKernel) -> None:
    writer = _PagedWriter(code, kernel)
    if kernel.only_folds:
        writer.fold_shared_parts()
    else:
        writer.attend()


class _Partial(NamedTuple):
    """A row's result over some keys: `dim` weighted sums, then the peak and the mass."""

    sums: Pointer
    dim: int

    @property
    def peak(self) -> Pointer:
        return self.sums.at(self.dim)

    @property
    def mass(self) -> Pointer:
        return self.sums.at(self.dim + 1)

    def vectors(self) -> Iterator[tuple[Index, int]]:
        code = self.sums.address.code
        return code.spans(self.dim, [code.target.lanes(self.sums.dtype), 1])

    def clear(self) -> None:
        code, kind = self.sums.address.code, IN_REGISTER[self.sums.dtype]
        for feature, width in self.vectors():
            self.sums.at(feature).store(code.constant(0, kind, width))
        self.peak.store(code.constant(-math.inf, kind))
        self.mass.store(code.constant(0, kind))

    def copy_to(self, target: _Partial) -> None:
        for feature, width in self.vectors():
            target.sums.at(feature).store(self.sums.at(feature).load(width))
        target.peak.store(self.peak.load(2))

    def fold_in(self, later: _Partial) -> None:
        """Bring both to the higher peak, and add."""
        peaks = self.sums.address.code.vector([self.peak.load(), later.peak.load()])
        peak = peaks.fold(larger)
        factors = exp_of_negative(peaks - shift_for(peak))
        own, other = factors.lane(0), factors.lane(1)
        for feature, width in self.vectors():
            place = self.sums.at(feature)
            place.store(fma(later.sums.at(feature).load(width), other, place.load(width) * own))
        self.mass.store(fma(later.mass.load(), other, self.mass.load() * own))
        self.peak.store(peak)


class _TokenRun(NamedTuple):
    """Neighbouring tokens of one sequence. Its rows are their query heads, token by token."""

    first: Val
    tokens: Val
    first_part: Index
    parts: Index  # from the first that a token sees to the last


class _PagedWriter:
    def __init__(self, code: KernelCode, kernel: PagedAttentionKernel) -> None:
        self._code, self._kernel = code, kernel
        self._tokens, self._heads, self._columns = code.sizes([kernel.tokens, kernel.heads, kernel.columns])
        self._shares_parts = _shares_parts(kernel, self._tokens, self._columns)
        parts = [code.scratch(kernel.dtype, elements) for elements in _scratch_parts(kernel, code.target)]
        self._queries, self._running, self._scores, self._partials = parts
        tallest = code.target.tile_rows
        self._offsets, self._upcoming = code.scratch(INT64, PART // PAGE), code.scratch(INT64, PART // PAGE)
        self._starts, self._stops = code.scratch(INT64, tallest), code.scratch(INT64, tallest)
        of_one_token = kernel.group % tallest
        self._heights = sorted({tallest, of_one_token if of_one_token > 1 else tallest // 2, 1}, reverse=True)

    def attend(self) -> None:
        """Tasks get equal numbers of parts, since the sequences' lengths may differ widely."""
        code, heads, shares = self._code, self._heads, self._shares_parts
        units = Variable(code.index(0))
        for block in self._blocks():
            units.set(units.get() + block.parts * heads)
        own_share = code.share(units.get())
        units.set(0)
        for block in self._blocks():
            before, count = units.get(), block.parts * heads
            units.set(before + count)
            step = select(shares, 1, block.parts)
            start, stop = (ceil_div(smaller(larger(edge - before, 0), count), step) * step for edge in own_share)
            walks = block.tokens.equals(1) & shares if gains_by_walking(code.target, self._kernel.group) else False
            for walking in code.branches(walks):
                if walking:
                    self._walk_parts(block, start, stop)
                    continue
                for unit in code.range(start, stop):
                    # Shared parts go head by head, which is the order of a page's memory.
                    head = select(shares, unit % heads, unit // block.parts)
                    part = block.first_part + select(shares, unit // heads, unit % block.parts)
                    self._attend_to_part(block, head, part)

    def fold_shared_parts(self) -> None:
        code, running = self._code, self._in_scratch(self._running, 0)
        for token, head, member in code.own_units([self._tokens, self._heads, self._kernel.group]):
            self._begin_softmax(running, head, member)
            for part in code.range(self._start(token) // PART, ceil_div(self._limit(token), PART)):
                running.fold_in(self._shared(token, head, member, part))
            self._store_result(running, token, head, member)

    def _locate(self, ref: Ref, *position: Index) -> Pointer:
        return self._code.pointer(ref).at(dot(position, self._code.sizes(ref.strides)))

    def _index(self, ref: Ref, bound: Index, *position: Index) -> Val:
        """Kept below `bound`, so that no data can lead outside the operands."""
        clamped: Val = larger(smaller(self._locate(ref, *position).load(), bound - 1), 0)
        return clamped

    def _limit(self, token: Index) -> Val:
        return self._index(self._kernel.limits, self._columns * PAGE + 1, token)

    def _start(self, token: Index) -> Index:
        window = self._kernel.window
        return 0 if window is None else larger(self._limit(token) - window, 0)

    def _owner(self, token: Index) -> Val:
        return self._index(self._kernel.owners, self._code.size(self._kernel.sequences), token)

    def _in_scratch(self, start: Pointer, row: Index) -> _Partial:
        return _Partial(start.at(row * _partial_stride(self._kernel)), self._kernel.dim)

    def _shared(self, token: Index, head: Index, member: Index, part: Index) -> _Partial:
        entry = token * _parts_of_a_token(self._kernel, self._columns) + part - self._start(token) // PART
        return _Partial(self._locate(self._kernel.partials, entry, head, member), self._kernel.dim)

    def _blocks(self) -> Iterator[_TokenRun]:
        code = self._code
        for first, tokens in equal_runs(code, self._owner, 0, self._tokens, _block_tokens(self._kernel)):
            earliest = Variable(code.index(self._start(first)))
            reach = Variable(code.index(1))  # rows that see nothing still need their zeros
            for token in code.range(first, first + tokens):
                earliest.set(smaller(earliest.get(), self._start(token)))
                reach.set(larger(reach.get(), self._limit(token)))
            first_part = earliest.get() // PART
            yield _TokenRun(first, tokens, first_part, ceil_div(reach.get(), PART) - first_part)

    def _rows(self, block: _TokenRun, start: Index, stop: Index) -> Iterator[tuple[Index, Index, Index]]:
        """Each row's number in the block, its token, and its place in the group."""
        for row in self._code.range(start, stop):
            yield row, block.first + row // self._kernel.group, row % self._kernel.group

    def _attend_to_part(self, block: _TokenRun, head: Index, part: Index) -> None:
        code, shares, rows = self._code, self._shares_parts, block.tokens * self._kernel.group
        for _ in code.when(code.index(part).equals(block.first_part) | shares):
            for row, token, member in self._rows(block, 0, rows):
                self._begin_row(row, token, head, member)
        pages = self._pages(block, head, part)
        for top, height in code.blocks(0, rows, self._heights[0]):
            self._tile(block, pages, part, top, height)
            for row, token, member in self._rows(block, top, top + height):
                partial = self._in_scratch(self._partials, row - top)
                seen = self._seen_by(row - top)
                for _ in code.when(seen.start < seen.stop):
                    for sharing in code.branches(shares):
                        if sharing:
                            partial.copy_to(self._shared(token, head, member, part))
                        else:
                            self._in_scratch(self._running, row).fold_in(partial)
        for _ in code.when(self._is_last(block, part)):
            for row, token, member in self._rows(block, 0, rows):
                self._store_result(self._in_scratch(self._running, row), token, head, member)

    def _walk_parts(self, block: _TokenRun, start: Index, stop: Index) -> None:
        """Some of a single token's shared parts."""
        code, token = self._code, block.first
        for (number,), first_head, last_head in code.runs(start, stop, [block.parts, self._heads]):
            part = block.first_part + number
            seen = KeySpan(*(self._in_part(edge, part) for edge in (self._start(token), self._limit(token))))
            for _ in code.when(seen.start < seen.stop):
                for head, heads in code.blocks(first_head, last_head, _block_tokens(self._kernel)):
                    walk = PageWalk(self._pages(block, head, part, heads), code.index(heads), self._kernel.group, seen)
                    self._walk(walk, token, head, part)

    def _walk(self, walk: PageWalk, token: Index, first_head: Index, part: Index) -> None:
        code, kernel, rows = self._code, self._kernel, walk.heads * walk.group
        for row in code.range(0, rows):
            self._begin_row(row, token, first_head + row // walk.group, row % walk.group)
        code.outline(score_pages, kernel.scoring, walk, self._queries, self._scores)
        self._weigh_rows(rows, self._running, lambda _: walk.seen, self._scored(walk.seen))
        code.outline(add_pages, walk, self._scores, self._running, _partial_stride(kernel))
        for row in code.range(0, rows):
            shared = self._shared(token, first_head + row // walk.group, row % walk.group, part)
            self._in_scratch(self._running, row).copy_to(shared)

    def _is_last(self, block: _TokenRun, part: Index) -> Val:
        """Whether this task has now taken the rows through all their parts."""
        return self._code.index(select(self._shares_parts, -1, block.first_part + block.parts - 1)).equals(part)

    def _begin_row(self, row: Index, token: Index, head: Index, member: Index) -> None:
        kernel, running = self._kernel, self._in_scratch(self._running, row)
        query, stride = self._locate(kernel.q, token, head, member), self._code.size(kernel.q.strides[-1])
        for feature, width in running.vectors():
            element = widened(query.at(feature * stride).load(width, stride), kernel.dtype)
            self._queries.at(row * kernel.dim + feature).store(element * kernel.scoring.scale)
        self._begin_softmax(running, head, member)
        # A block's rows lie far apart, where the CPU does not look ahead.
        self._fetch_row(kernel.q, token, head + 1, member)
        self._fetch_row(kernel.output, token, head, member)

    def _fetch_row(self, ref: Ref, token: Index, head: Index, member: Index) -> None:
        if ref.strides[-1] == 1:
            for feature in range(0, self._kernel.dim, CACHE_LINE // ref.dtype.itemsize):
                self._locate(ref, token, head, member, feature).prefetch(level=2)

    def _begin_softmax(self, running: _Partial, head: Index, member: Index) -> None:
        running.clear()
        if self._kernel.sinks is not None:
            peak = peak_of_sink(self._locate(self._kernel.sinks, head, member).load())
            running.peak.store(peak)
            running.mass.store(peak.like(1))

    def _pages(self, block: _TokenRun, head: Index, part: Index, heads: Index = 1) -> PartPages:
        """Of the first of some `heads`."""
        code, kernel, owner = self._code, self._kernel, self._owner(block.first)
        next_head = select(self._shares_parts, (head + heads) % self._heads, head)
        next_part = select(code.index(next_head) > head, part, part + 1)
        self._find_pages(owner, head, part, self._offsets)
        self._find_pages(owner, next_head, next_part, self._upcoming)
        keys, values = code.pointer(kernel.keys), code.pointer(kernel.values)
        return PartPages(keys, values, self._offsets, self._upcoming, kernel.dim)

    def _find_pages(self, owner: Index, head: Index, part: Index, offsets: Pointer) -> None:
        code, kernel = self._code, self._kernel
        for number in code.range(0, PART // PAGE):
            column = smaller(part * (PART // PAGE) + number, self._columns - 1)
            page = self._index(kernel.tables, code.size(kernel.pages), owner, column)
            offsets.at(number).store((page * self._heads + head) * PAGE * kernel.dim)

    def _seen_by(self, row: Index) -> KeySpan:
        """Of a row of the current tile."""
        return KeySpan(0 if self._kernel.window is None else self._starts.at(row).load(), self._stops.at(row).load())

    def _in_part(self, key: Index, part: Index) -> Val:
        return self._code.index(smaller(larger(key - part * PART, 0), PART))

    def _scored(self, seen: KeySpan) -> KeySpan:
        """Whole vectors, at fixed places. Those that a row does not see add exact zeros to its mass."""
        width = self._code.target.panel_width(self._kernel.dtype)
        return KeySpan(seen.start // width * width, ceil_div(seen.stop, width) * width)

    def _weigh_rows(self, rows: Index, partials: Pointer, seen_by: Callable[[Index], KeySpan], scored: KeySpan) -> None:
        """In two loops, so that no row's weights have to wait for its peak."""
        code = self._code
        for row in code.range(0, rows):
            peak = find_peak(code, self._scores.at(row * PART), seen_by(row), scored)
            self._in_scratch(partials, row).peak.store(peak)
        for row in code.range(0, rows):
            partial = self._in_scratch(partials, row)
            partial.mass.store(weigh(code, self._scores.at(row * PART), partial.peak.load(), scored))

    def _note_seen(self, block: _TokenRun, part: Index, top: Index, height: Index) -> tuple[KeySpan, KeySpan]:
        """Fill in what `_seen_by` reads. Gives the keys that any row of the tile sees, and those that all do."""
        code = self._code
        earliest, latest = Variable(code.index(PART)), Variable(code.index(0))
        shortest, longest = Variable(code.index(PART)), Variable(code.index(0))
        for row, token, _ in self._rows(block, top, top + height):
            for edge, noted, least, most in (
                (self._start(token), self._starts, earliest, latest),
                (self._limit(token), self._stops, shortest, longest),
            ):
                in_part = self._in_part(edge, part)
                noted.at(row - top).store(in_part)
                least.set(smaller(least.get(), in_part))
                most.set(larger(most.get(), in_part))
        return KeySpan(earliest.get(), longest.get()), KeySpan(latest.get(), larger(shortest.get(), latest.get()))

    def _tile(self, block: _TokenRun, pages: PartPages, part: Index, top: Index, height: Index) -> None:
        """The partial results of some rows."""
        code = self._code
        by_any, by_all = self._note_seen(block, part, top, height)
        scored = self._scored(by_any)

        def scores(row: Index) -> Pointer:
            return self._scores.at(row * PART)

        def partial(row: Index) -> _Partial:
            return self._in_scratch(self._partials, row)

        for rows in rows_of_tile(code, height, self._heights):
            queries = [self._queries.at((top + row) * pages.dim) for row in rows]
            code.outline(score, self._kernel.scoring, pages, queries, self._scores, scored)
        self._weigh_rows(height, self._partials, self._seen_by, scored)

        def add(rows: Sequence[Index], keys: KeySpan, goes_on: Condition) -> None:
            sums = [partial(row).sums for row in rows]
            flag = code.index(select(goes_on, 1, 0))
            code.outline(add_values, pages, list(map(scores, rows)), sums, KeySpan(*map(code.index, keys)), flag)

        # A weight of zero would not hide another token's NaN, so each row takes its first and last few keys alone.
        starts_differ = False if self._kernel.window is None else by_any.start < by_all.start
        for _ in code.when(starts_differ):
            for row in code.range(0, height):
                own = self._seen_by(row)
                add([row], KeySpan(own.start, smaller(own.stop, by_all.start)), goes_on=False)
        for rows in rows_of_tile(code, height, self._heights):
            add(rows, by_all, goes_on=starts_differ)
        for row in code.range(0, height):
            own = self._seen_by(row)
            for _ in code.when(own.stop > by_all.stop):
                add([row], KeySpan(by_all.stop, own.stop), goes_on=True)

    def _store_result(self, running: _Partial, token: Index, head: Index, member: Index) -> None:
        factor, _ = finish(running.peak.load(), running.mass.load())
        output = self._locate(self._kernel.output, token, head, member)
        for feature, width in running.vectors():
            output.at(feature).store(running.sums.at(feature).load(width) * factor)
