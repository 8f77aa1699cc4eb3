"""Which tokens run in the next step. It knows nothing of models.

The oldest request comes first. It may take the memory of any other, which is computed again later, and nothing
overtakes a request that waits for memory. So every request that would fit alone comes to its end.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from operator import attrgetter
from typing import Generic

from einloom._engine.cache import StateCache
from einloom._engine.cache_size import MOST_SEQUENCES
from einloom._engine.sequences import Chunk, S
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE
from einloom._records import record

_by_age = attrgetter("number")


@record
class StepLimits:
    sequences: int = MOST_SEQUENCES
    prompt_tokens: int = 512
    prompt_tokens_beside_streams: int = 64  # someone is waiting for each of a stream's tokens
    prompt_rows: int = 128  # of logits
    replayed_tokens: int = 64  # any more count as a prompt's


class Scheduler(Generic[S]):
    def __init__(self, cache: StateCache, limits: StepLimits) -> None:
        self.cache, self._limits = cache, limits
        self._numbers = itertools.count()
        # Both are in order of age.
        self._waiting: list[S] = []
        self._running: list[S] = []

    def add(self, sequence: S) -> None:
        """It may have been in another scheduler, whose cache is lost."""
        sequence.number, sequence.pages = next(self._numbers), []
        sequence.computed = sequence.replayed = sequence.published = 0
        self._waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        self.suspend(sequence)
        self._waiting.remove(sequence)

    def suspend(self, sequence: S) -> None:
        """Take its memory. It goes on from its last full page, unless that is evicted meanwhile."""
        if sequence.pages:
            self.cache.release(sequence)
            self._running.remove(sequence)
            insort(self._waiting, sequence, key=_by_age)

    def plan(self) -> list[Chunk[S]]:
        """Never empty while some sequence is not paused."""
        active = [sequence for sequence in self._running if not sequence.is_paused][: self._limits.sequences]
        ready = [sequence for sequence in active if sequence.pages and self._provide_for(sequence)]
        if self._waiting and len(ready) == len(active):
            ready += self._admit(self._limits.sequences - len(ready))
        chunks, prompts, replays_left = [], [], self._limits.replayed_tokens
        for sequence in ready:
            if sequence.missing == 1 or self._may_replay(sequence, replays_left):
                chunks.append(Chunk(sequence, sequence.computed, sequence.tokens[sequence.computed :], 1))
                replays_left -= sequence.replayed
            else:
                prompts.append(sequence)
        if prompts:
            chunks += self._prompt_chunks(prompts, beside_streams=any(chunk.sequence.is_stream for chunk in chunks))
        return chunks

    def room_for_drafts(self, sequence: S, wanted: int) -> int:
        """How many of so many more tokens it has memory for. None is taken from another sequence."""
        return self.cache.room(sequence, len(sequence.tokens) + wanted) - len(sequence.tokens)

    def _may_replay(self, sequence: S, most: int) -> bool:
        return sequence.is_decoding and sequence.replayed <= most and self.room_for_drafts(sequence, 0) == 0

    def _provide_for(self, sequence: S) -> bool:
        """Gives it what a new token needs, if need be from a paused sequence or else from the youngest."""
        while not self.cache.provide(sequence):
            if not (self._suspend_a_paused_one() or self._suspend_one_younger_than(sequence)):
                return False
        return True

    def _suspend_a_paused_one(self) -> bool:
        paused = [sequence for sequence in self._running if sequence.is_paused]
        if paused:
            self.suspend(paused[-1])
        return bool(paused)

    def _suspend_one_younger_than(self, sequence: S) -> bool:
        youngest = self._running[-1]
        if youngest is not sequence:
            self.suspend(youngest)
        return youngest is not sequence

    def _admit(self, places: int) -> list[S]:
        admitted = []
        candidates = itertools.islice((sequence for sequence in self._waiting if not sequence.is_paused), places)
        for sequence in list(candidates):
            keys = sequence.keys_of(len(sequence.tokens) // PAGE)[: sequence.first_wanted // PAGE]
            pages = self.cache.resumable(keys)
            if self._leave_to_another(keys, pages):
                continue
            if not self._make_room(sequence, pages):
                break
            self._start(sequence, keys, pages)
            admitted.append(sequence)
        return admitted

    def _leave_to_another(self, keys: list[bytes], resumable: int) -> bool:
        """Prompts that arrive together wait for the first to compute what they share, and tell it where that ends."""
        for other in self._running:
            ahead, most = max(resumable, other.published), min(len(keys), len(other.keys))
            if ahead < most and other.keys[ahead] == keys[ahead] and not other.is_paused:
                other.expect_fork(_shared_pages(keys, other.keys) * PAGE)
                return True
        return False

    def _make_room(self, sequence: S, pages: int) -> bool:
        while not self.cache.has_room(sequence, pages):
            if not self._suspend_a_paused_one():
                return False
        return True

    def _start(self, sequence: S, keys: list[bytes], pages: int) -> None:
        # Others are likely to go on from where it does, and from where it leaves the texts that have been seen.
        sequence.expect_fork(pages * PAGE)
        sequence.expect_fork(len(self.cache.full_pages.find(keys)) * PAGE)
        self.cache.start(sequence, pages)
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self._waiting.remove(sequence)
        insort(self._running, sequence, key=_by_age)

    def _prompt_chunks(self, sequences: list[S], beside_streams: bool) -> list[Chunk[S]]:
        """The oldest is sure of half the step. The rest goes to the shortest, so that it waits for no long prompt."""
        tokens = self._limits.prompt_tokens_beside_streams if beside_streams else self._limits.prompt_tokens
        oldest = min(sequences, key=_by_age)
        shares = {oldest: min(oldest.missing, ceil_div(tokens, 2))}
        tokens -= shares[oldest]
        for sequence in sorted(sequences, key=attrgetter("missing")):
            so_far = shares.get(sequence, 0)
            shares[sequence] = min(sequence.missing, so_far + tokens)
            tokens -= shares[sequence] - so_far

        chunks, rows_left = [], self._limits.prompt_rows
        for sequence, share in shares.items():
            start = sequence.computed
            stop = self.cache.room(sequence, min(start + share, sequence.first_wanted + rows_left))
            rows = max(stop - sequence.first_wanted, 0)
            rows_left -= rows
            if stop > start:
                chunks.append(Chunk(sequence, start, sequence.tokens[start:stop], rows))
        return chunks


def _shared_pages(keys: list[bytes], others: list[bytes]) -> int:
    """A key depends on all the pages before it, so once two differ, all later ones do."""
    return bisect_left(range(min(len(keys), len(others))), True, key=lambda page: keys[page] != others[page])
