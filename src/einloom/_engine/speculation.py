"""Guesses at the next tokens, which a step checks together with the last real one.

A guess is accepted only if it is the very token that the sampler then picks. So drafts change the speed alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from weakref import WeakKeyDictionary

from einloom._distributed.process_group import ProcessGroup
from einloom._engine.draft_model import DraftModel
from einloom._engine.lookup import HitRate, PastLookup
from einloom._engine.requests import Generation, Request
from einloom._engine.scheduler import Scheduler
from einloom._engine.sequences import Chunk

_DRAFTS_IN_A_STEP, _LONGEST_DRAFT, _LONGEST_FROM_A_MODEL = 32, 17, 5
# A drafted token must be likely enough to repay its row, which costs more the more rows a step has already.
_LEAST_CHANCE, _FOR_EACH_ROW, _FOR_A_MODEL, _ALWAYS_ENOUGH = 0.15, 0.05, 0.25, 0.85
_FOR_A_REPLAY = 0.1  # with recurrent layers it also costs a saved state, and may make the drafts before it run again
_EXPECTED_OF_A_MODEL = 0.7
_FIRST_REST, _LONGEST_REST = 4, 64  # in steps


class _ModelRecord:
    """How a draft model fares on one answer. While it does badly it rests, for longer after each new failure."""

    def __init__(self) -> None:
        self._rate = HitRate(_EXPECTED_OF_A_MODEL)
        self._rest, self._rested = _FIRST_REST, 0

    def worth_drafting(self, least_chance: float) -> int:
        count = sum(self._rate.value**length >= least_chance for length in range(1, _LONGEST_FROM_A_MODEL + 1))
        if count or least_chance > _EXPECTED_OF_A_MODEL:  # then it is the batch that is too large
            return count
        self._rested += 1
        if self._rested < self._rest:
            return 0
        self._rest, self._rested = min(2 * self._rest, _LONGEST_REST), 0
        return 1

    def note(self, drafts: Sequence[int], picked: Sequence[int]) -> None:
        """`picked` ends at the first difference."""
        for draft, token in zip(drafts, picked):
            self._rate.note(draft == token)
            if draft == token:
                self._rest = 1


class Speculator:
    """Takes drafts from the first that has some: the grammar, the sequence's own past, the draft model."""

    def __init__(self, model: DraftModel | None, vocab: int, processes: ProcessGroup) -> None:
        self._model, self._vocab, self._processes = model, vocab, processes
        self._lookups: WeakKeyDictionary[Generation, PastLookup] = WeakKeyDictionary()
        self._records: WeakKeyDictionary[Generation, _ModelRecord] = WeakKeyDictionary()
        self._from_model: dict[Generation, list[int]] = {}  # in this step

    def with_drafts(self, chunks: list[Chunk[Request]], scheduler: Scheduler[Request]) -> list[Chunk[Request]]:
        rows = sum(len(chunk.ids) for chunk in chunks)
        alone = _LEAST_CHANCE + (_FOR_A_REPLAY if scheduler.cache.replays else 0)
        least_chance = min(alone + _FOR_EACH_ROW * (rows - 1), _ALWAYS_ENOUGH)
        drafts: dict[Request, list[int]] = {}
        for_model: dict[Generation, int] = {}
        room = _DRAFTS_IN_A_STEP
        for request, _, _, wanted_rows in chunks:
            if not (isinstance(request, Generation) and request.is_decoding and wanted_rows):
                continue
            most = min(room, _LONGEST_DRAFT, request.tokens_left - 1)
            if guesses := self._without_a_model(request, most, least_chance):
                drafts[request] = guesses[: scheduler.room_for_drafts(request, len(guesses))]
                room -= len(guesses)
            elif self._model:
                worth = self._records.setdefault(request, _ModelRecord()).worth_drafting(least_chance + _FOR_A_MODEL)
                if count := scheduler.room_for_drafts(request, min(worth, most)):
                    for_model[request] = count
                    room -= count
        self._from_model = self._ask_model(for_model) if for_model else {}
        drafts.update(self._from_model.items())
        return [_lengthened(chunk, drafts.get(chunk.sequence, [])) for chunk in chunks] if drafts else chunks

    def after_step(self, computed: dict[Request, int]) -> None:
        """The requests have taken their tokens, but their `computed` is still that of before the step."""
        for request, drafts in self._from_model.items():
            self._records[request].note(drafts, request.tokens[request.computed + request.replayed + 1 :])
        self._from_model = {}
        if self._model:
            self._model.follow(computed)

    def _without_a_model(self, request: Generation, most: int, least_chance: float) -> list[int]:
        if forced := request.forced_tokens():
            return forced[:most]
        if (lookup := self._lookups.get(request)) is None:
            lookup = self._lookups[request] = PastLookup(request.tokens)
        if self._model:  # whose guess is better than a doubtful one of these
            least_chance = max(least_chance, _EXPECTED_OF_A_MODEL)
        return request.allowed_of(lookup.draft(most, least_chance))

    def _ask_model(self, counts: dict[Generation, int]) -> dict[Generation, list[int]]:
        assert self._model is not None
        own = self._model.draft(counts)
        agreed = self._processes.exchange("drafts", list(own.values()))[0]
        known = [list(takewhile(lambda token: token < self._vocab, drafts)) for drafts in agreed]
        return dict(zip(own, known))


def _lengthened(chunk: Chunk[Request], drafts: list[int]) -> Chunk[Request]:
    return chunk._replace(ids=chunk.ids + drafts, rows=chunk.rows + len(drafts))
