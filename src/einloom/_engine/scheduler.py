"""Which tokens run in the next step, and in which pages. It knows nothing of models.

The oldest request comes first. It may take the pages of any other, which is computed again later, and nothing overtakes
a request that waits for pages. So every request that would fit alone comes to its end.
"""

from __future__ import annotations

import itertools
from bisect import insort
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from einloom._engine.pages import PagePool, page_key
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE

_by_age = attrgetter("number")


@dataclass(frozen=True)
class StepLimits:
    sequences: int = 64
    prompt_tokens: int = 512
    prompt_tokens_beside_streams: int = 64  # someone is waiting for each of a stream's tokens
    prompt_rows: int = 128  # of logits


class Scheduled:
    """A sequence of tokens, as the scheduler sees it."""

    def __init__(self, tokens: list[int], first_wanted: int, scope: bytes = b"") -> None:
        """Only sequences of one `scope` share pages."""
        self.tokens, self.scope, self.is_stream = tokens, scope, False
        self.first_wanted = first_wanted  # the position from which on it needs logits
        self.number = 0
        self.pages: list[int] = []
        self.computed = 0  # how many of the tokens are in the pages
        self.published = 0  # how many of the pages others can find
        self.reused: int | None = None  # the tokens that were in the cache when it first ran
        self.read_by_draft_model = 0  # tokens
        self.keys: list[bytes] = []

    @property
    def is_paused(self) -> bool:
        """Another thread may end a pause at any time, but only a step begins one."""
        return False

    @property
    def missing(self) -> int:
        return len(self.tokens) - self.computed

    def keys_of(self, pages: int) -> list[bytes]:
        """Of at least so many of its first pages, which must be full."""
        for start in range(len(self.keys) * PAGE, pages * PAGE, PAGE):
            self.keys.append(page_key(self.keys[-1] if self.keys else self.scope, self.tokens[start : start + PAGE]))
        return self.keys


S = TypeVar("S", bound=Scheduled)


class Chunk(NamedTuple, Generic[S]):
    """One sequence's share of a step. The last `rows` of its ids want logits."""

    sequence: S
    start: int
    ids: list[int]
    rows: int

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)


class Scheduler(Generic[S]):
    def __init__(self, pool: PagePool, limits: StepLimits) -> None:
        self.pool, self._limits = pool, limits
        self._numbers = itertools.count()
        # Both are in order of age. A running sequence has pages for its tokens, but perhaps not yet for the last.
        self._waiting: list[S] = []
        self._running: list[S] = []

    def add(self, sequence: S) -> None:
        sequence.number, sequence.pages, sequence.computed, sequence.published = next(self._numbers), [], 0, 0
        self._waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        self.suspend(sequence)
        self._waiting.remove(sequence)

    def suspend(self, sequence: S) -> None:
        """Take its pages. It finds the full ones again, unless they are evicted meanwhile."""
        if sequence.pages:
            self.pool.release(sequence.pages)
            sequence.pages, sequence.computed, sequence.published = [], 0, 0
            self._running.remove(sequence)
            insort(self._waiting, sequence, key=_by_age)

    def plan(self) -> list[Chunk[S]]:
        """Never empty while some sequence is not paused."""
        active = [sequence for sequence in self._running if not sequence.is_paused][: self._limits.sequences]
        ready = [sequence for sequence in active if sequence.pages and self._has_pages_for_all(sequence)]
        if self._waiting and len(ready) == len(active):
            ready += self._admit(self._limits.sequences - len(ready))
        chunks = [Chunk(own, own.computed, own.tokens[-1:], 1) for own in ready if own.missing == 1]
        if len(chunks) < len(ready):
            beside_streams = any(chunk.sequence.is_stream for chunk in chunks)
            chunks += self._prompt_chunks([sequence for sequence in ready if sequence.missing > 1], beside_streams)
        return chunks

    def room_for_drafts(self, sequence: S, wanted: int) -> int:
        """How many of so many more tokens it has pages for. None are taken from another sequence."""
        while len(sequence.pages) * PAGE < len(sequence.tokens) + wanted and self.pool.available:
            sequence.pages.append(self.pool.take())
        return min(wanted, len(sequence.pages) * PAGE - len(sequence.tokens))

    def advance(self, sequence: S, computed: int) -> None:
        """Note that so many of its tokens are now in its pages."""
        sequence.computed, full = computed, computed // PAGE
        for number in range(sequence.published, full):
            sequence.pages[number] = self.pool.publish(sequence.pages[number], sequence.keys_of(full)[number])
        sequence.published = full

    def _has_pages_for_all(self, sequence: S) -> bool:
        """Gives it what a new token needs, if need be from a paused sequence or else from the youngest."""
        while len(sequence.pages) * PAGE < len(sequence.tokens):
            if self.pool.available:
                sequence.pages.append(self.pool.take())
            elif not (self._suspend_a_paused_one() or self._suspend_one_younger_than(sequence)):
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
            reusable = sequence.first_wanted // PAGE
            keys = sequence.keys_of(len(sequence.tokens) // PAGE)[:reusable]
            found = self.pool.find(keys)
            if len(found) < reusable and self._is_being_computed(len(found), keys[len(found)]):
                continue
            if not self._make_room(sequence, found):
                break
            self._start(sequence, found)
            admitted.append(sequence)
        return admitted

    def _is_being_computed(self, number: int, key: bytes) -> bool:
        """Prompts that arrive together wait for the first to compute what they share."""
        return any(
            other.published <= number < len(other.keys) and other.keys[number] == key and not other.is_paused
            for other in self._running
        )

    def _make_room(self, sequence: S, found: list[int]) -> bool:
        needed = ceil_div(len(sequence.tokens), PAGE) - len(found)
        while self.pool.available - self.pool.count_idle(found) < needed:
            if not self._suspend_a_paused_one():
                return False
        return True

    def _start(self, sequence: S, found: list[int]) -> None:
        for page in found:
            self.pool.hold(page)
        fresh = [self.pool.take() for _ in range(len(found), ceil_div(len(sequence.tokens), PAGE))]
        sequence.pages, sequence.published, sequence.computed = found + fresh, len(found), len(found) * PAGE
        sequence.read_by_draft_model = sequence.computed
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
            stop = min(start + share, sequence.first_wanted + rows_left)
            rows = max(stop - sequence.first_wanted, 0)
            rows_left -= rows
            if stop > start:
                chunks.append(Chunk(sequence, start, sequence.tokens[start:stop], rows))
        return chunks
