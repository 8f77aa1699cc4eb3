"""The inner loops of paged attention: a few rows meet one part of their keys. No sum depends on how many rows."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from einloom._backends.cpu.kernels.attention_scores import shaped, shift_for
from einloom._backends.cpu.kernels.code import (
    I32,
    Code,
    Index,
    Val,
    Variable,
    fitting,
    larger,
    select,
    smaller,
)
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, widened
from einloom._backends.cpu.kernels.functions import exp_of_negative
from einloom._backends.cpu.kernels.runs import add_outer_product
from einloom._backends.cpu.kernels.tiles import CACHE_LINE
from einloom._backends.cpu.target import Target
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE
from einloom._ops.scoring import ScoreFunction
from einloom._storage.dtypes import DType

PART = 128  # keys; changing it changes the bits


class KeySpan(NamedTuple):
    """Some of a part's keys."""

    start: Index
    stop: Index


class PartPages(NamedTuple):
    """One head's keys and values in one part."""

    keys: Pointer
    values: Pointer
    offsets: Pointer  # of each page, from both of those
    upcoming: Pointer  # the offsets of the pages that a task is likely to read next
    dim: int

    def start(self, store: Pointer, page: Index) -> Pointer:
        return store.at(self.offsets.at(page).load())


def _tile_width(target: Target, dtype: DType, rows: int) -> int:
    """One or two rows need more vectors to hide a multiply-add's latency. No chain of sums changes by that."""
    return target.panel_width(dtype) * (2 if rows <= 2 else 1)


def score(
    code: Code, scoring: ScoreFunction, pages: PartPages, queries: Sequence[Pointer], scores: Pointer, scored: KeySpan
) -> None:
    """Each query's scores for some of the part's keys. Meanwhile their values are fetched."""
    dtype = scores.dtype
    keys_at_once = _tile_width(code.target, dtype, len(queries))
    width = min(keys_at_once, PAGE)
    for first in code.range(scored.start // keys_at_once * keys_at_once, scored.stop, keys_at_once):
        starts = [first + offset for offset in range(0, keys_at_once, width)]
        keys = [pages.start(pages.keys, key // PAGE).at(key % PAGE) for key in starts]
        values = [pages.start(pages.values, key // PAGE) for key in starts]
        sums = [[Variable(code.constant(0, IN_REGISTER[dtype], width)) for _ in queries] for _ in starts]
        for feature in code.range(0, pages.dim):
            for of_keys, of_values, totals in zip(keys, values, sums):
                of_values.at(feature * PAGE).prefetch(code.target.cache_level_for_streams)
                add_outer_product(totals, queries, feature, widened(of_keys.at(feature * PAGE).load(width), dtype))
        for key, totals in zip(starts, sums):
            for row, total in enumerate(totals):
                scores.at(row * PART + key).store(shaped(scoring, total.get()))


def find_peak(code: Code, scores: Pointer, seen: KeySpan, scored: KeySpan) -> Val:
    """Of the scores that a row sees. The others are hidden."""
    kind, lanes = IN_REGISTER[scores.dtype], code.target.lanes(scores.dtype)
    numbers = code.lane_numbers(lanes).convert("trunc", I32)
    for key in code.range(scored.start, smaller(seen.start, scored.stop), lanes):
        is_seen = numbers >= code.index(seen.start - key).convert("trunc", I32)
        scores.at(key).store(select(is_seen, scores.at(key).load(lanes), -math.inf))
    for key in code.range(larger(seen.stop // lanes * lanes, scored.start), scored.stop, lanes):
        is_seen = numbers < code.index(seen.stop - key).convert("trunc", I32)
        scores.at(key).store(select(is_seen, scores.at(key).load(lanes), -math.inf))
    width = code.target.panel_width(scores.dtype)
    highest = Variable(code.constant(-math.inf, kind, width))
    for key in code.range(*scored, width):
        highest.set(larger(scores.at(key).load(width), highest.get()))
    return highest.get().fold(larger)


def weigh(code: Code, scores: Pointer, peak: Val, scored: KeySpan) -> Val:
    """Turn a row's scores into weights, and give their sum."""
    width = code.target.panel_width(scores.dtype)
    mass = Variable(code.constant(0, peak.kind, width))
    for key in code.range(*scored, width):
        weights = exp_of_negative(scores.at(key).load(width) - shift_for(peak))
        scores.at(key).store(weights)
        mass.set(mass.get() + weights)
    return mass.get().fold(operator.add)


def add_values(
    code: Code, pages: PartPages, weights: Sequence[Pointer], sums: Sequence[Pointer], keys: KeySpan, goes_on: Val
) -> None:
    """Begin each row's weighted sums with `keys`, or go on with them. Meanwhile the upcoming keys are fetched."""
    for feature, width in feature_spans(code, sums[0].dtype, len(sums), pages.dim):
        totals = [Variable(select(goes_on > 0, own.at(feature).load(width), 0)) for own in sums]
        for page in code.range(keys.start // PAGE, ceil_div(keys.stop, PAGE)):
            values, upcoming = pages.start(pages.values, page), pages.keys.at(pages.upcoming.at(page).load())
            add_page(totals, weights, values.at(feature), upcoming.at(feature), pages.dim, page, keys)
        for own, total in zip(sums, totals):
            own.at(feature).store(total.get())


def feature_spans(code: Code, dtype: DType, rows: int, dim: int) -> Iterator[tuple[Index, int]]:
    """The features whose sums are in registers together."""
    target = code.target
    widths = [_tile_width(target, dtype, rows), target.panel_width(dtype), target.lanes(dtype), 1]
    return code.spans(dim, fitting(widths, dim))


def add_page(
    totals: Sequence[Variable],
    weights: Sequence[Pointer],
    values: Pointer,
    upcoming: Pointer,
    dim: int,
    page: Index,
    keys: KeySpan,
) -> None:
    """Some features of those of `keys` that lie in one page. The same places of `upcoming` are fetched meanwhile."""
    code, width = values.address.code, totals[0].get().lanes
    for key in code.range(larger(keys.start, page * PAGE), smaller(keys.stop, (page + 1) * PAGE)):
        place = (key - page * PAGE) * dim
        for offset in range(0, width, CACHE_LINE // values.dtype.itemsize):
            upcoming.at(place + offset).prefetch(code.target.cache_level_for_streams)
        add_outer_product(totals, weights, key, widened(values.at(place).load(width), weights[0].dtype))
