"""Paged attention for a token that is alone in its sequence's chunk, as in decoding.

Its time goes into reading the pages. One head's share of a part is eight short pieces that lie far apart, so several
heads take their turns at each page, and memory is read in order. The chains of multiply-adds are those of
`paged_parts.py`, and so are the bits.
"""

from __future__ import annotations

from typing import NamedTuple

from einloom._backends.cpu.kernels.attention_scores import shaped
from einloom._backends.cpu.kernels.code import Code, Index, Variable, larger, select, smaller
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, widened
from einloom._backends.cpu.kernels.paged_parts import PART, KeySpan, PartPages, add_page, feature_spans
from einloom._backends.cpu.kernels.runs import add_outer_product
from einloom._backends.cpu.kernels.tiles import CACHE_LINE
from einloom._backends.cpu.target import Target
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE
from einloom._ops.scoring import ScoreFunction

_LARGEST_GROUP = 4  # with more query heads to a key, the time goes into arithmetic
_CHAINS = 8  # of multiply-adds at once, to hide their latency
_MOST_PIECES = 4  # at once, since each needs two registers for its addresses
_BYTES_AHEAD, _BYTES_FAR_AHEAD = 8 << 10, 32 << 10
_SYSTEM_PAGE = 4 << 10


def gains_by_walking(target: Target, group: int) -> bool:
    """Not on a CPU that wants several stretches of memory on the move, as a head's pieces are."""
    stretches, _ = target.stretches_fetched_at_once
    return group <= _LARGEST_GROUP and stretches == 1 and "avx2" in target.present


class PageWalk(NamedTuple):
    """The pieces of some neighbouring heads in one part, page after page. Its rows are their query heads."""

    pages: PartPages  # of the first head
    heads: Index
    group: int
    seen: KeySpan  # not empty

    @property
    def pieces(self) -> Index:
        count: Index = (ceil_div(self.seen.stop, PAGE) - self.seen.start // PAGE) * self.heads
        return count

    def page(self, piece: Index) -> Index:
        return self.seen.start // PAGE + piece // self.heads

    def rows(self, piece: Index) -> list[Index]:
        return [piece % self.heads * self.group + member for member in range(self.group)]

    def start(self, store: Pointer, piece: Index) -> Pointer:
        return self.pages.start(store, self.page(piece)).at(piece % self.heads * (PAGE * self.pages.dim))


class _Route(NamedTuple):
    """A walk through the keys or the values, and the one that follows it."""

    walk: PageWalk
    store: Pointer
    next_walk: PageWalk
    next_store: Pointer

    def look_ahead(self, piece: Index) -> Pointer:
        """Gives what to fetch while a piece is read.

        The cache is on the system's small pages, and the stream would halt at each until its address is translated.
        So one line of each is fetched much earlier.
        """
        far = self._later(piece, _BYTES_FAR_AHEAD)
        for offset in range(0, PAGE * self.walk.pages.dim, _SYSTEM_PAGE // far.dtype.itemsize):
            far.at(offset).prefetch(level=2)
        return self._later(piece, _BYTES_AHEAD)

    def _later(self, piece: Index, distance: int) -> Pointer:
        walk, next_walk = self.walk, self.next_walk
        later = piece + ceil_div(distance, PAGE * walk.pages.dim * self.store.dtype.itemsize)
        own = walk.start(self.store, smaller(later, walk.pieces - 1))
        beyond = next_walk.start(self.next_store, smaller(larger(later - walk.pieces, 0), next_walk.pieces - 1))
        return own._replace(address=select(later < walk.pieces, own.address, beyond.address))


def score_pages(code: Code, scoring: ScoreFunction, walk: PageWalk, queries: Pointer, scores: Pointer) -> None:
    """Each row's scores for the pages that it sees."""
    dtype, dim, keys = scores.dtype, walk.pages.dim, walk.pages.keys
    vectors = walk.group * ceil_div(PAGE, code.target.lanes(dtype))
    at_once = min(ceil_div(_CHAINS, vectors), _MOST_PIECES)
    route = _Route(walk, keys, walk, walk.pages.values)
    for first in code.range(0, walk.pieces, at_once):
        pieces = [smaller(first + number, walk.pieces - 1) for number in range(at_once)]
        starts = [walk.start(keys, piece) for piece in pieces]
        of_pieces = [[queries.at(row * dim) for row in walk.rows(piece)] for piece in pieces]
        sums = [[Variable(code.constant(0, IN_REGISTER[dtype], PAGE)) for _ in rows] for rows in of_pieces]
        # The pieces are multiplied side by side, but later ones are fetched in turn, each in its share of the features.
        share = ceil_div(dim, at_once)
        for number in range(at_once):
            ahead = route.look_ahead(first + number)
            for feature in code.range(number * share, min((number + 1) * share, dim)):
                for offset in range(0, at_once * PAGE, CACHE_LINE // keys.dtype.itemsize):
                    place = (feature - number * share) * (at_once * PAGE) + offset
                    ahead.at(place).prefetch(code.target.cache_level_for_streams)
                for start, rows, totals in zip(starts, of_pieces, sums):
                    add_outer_product(totals, rows, feature, widened(start.at(feature * PAGE).load(PAGE), dtype))
        for piece, totals in zip(pieces, sums):
            for row, total in zip(walk.rows(piece), totals):
                scores.at(row * PART + walk.page(piece) * PAGE).store(shaped(scoring, total.get()))


def add_pages(code: Code, walk: PageWalk, weights: Pointer, sums: Pointer, stride: int) -> None:
    """Add the weighted values to each row's sums, which lie `stride` apart."""
    pages = walk.pages
    upcoming = walk._replace(pages=pages._replace(offsets=pages.upcoming), seen=KeySpan(0, PART))
    route = _Route(walk, pages.values, upcoming, pages.keys)
    for piece in code.range(0, walk.pieces):
        values, ahead = walk.start(pages.values, piece), route.look_ahead(piece)
        rows = walk.rows(piece)
        of_rows = [weights.at(row * PART) for row in rows]
        for feature, width in feature_spans(code, sums.dtype, walk.group, pages.dim):
            places = [sums.at(row * stride + feature) for row in rows]
            totals = [Variable(place.load(width)) for place in places]
            add_page(totals, of_rows, values.at(feature), ahead.at(feature), pages.dim, walk.page(piece), walk.seen)
            for place, total in zip(places, totals):
                place.store(total.get())
