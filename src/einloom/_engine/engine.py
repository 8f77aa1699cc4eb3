"""The one loop that generates and scores. Requests join and leave at any step.

arrivals and departures --> the scheduler's chunks --> drafts --> one flat step --> each request takes its rows
"""

from __future__ import annotations

import hashlib
import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import field
from itertools import accumulate
from typing import NamedTuple

from einloom._distributed.process_group import ProcessGroup
from einloom._engine.adapters import AdapterShelf
from einloom._engine.cache import StateCache
from einloom._engine.cache_size import CacheSize
from einloom._engine.device_draws import DeviceDraws, RowsToDraw
from einloom._engine.draft_model import DraftModel
from einloom._engine.requests import Generation, Request
from einloom._engine.runner import Prediction, StepRunner
from einloom._engine.sampling import Sampler
from einloom._engine.scheduler import Scheduler, StepLimits
from einloom._engine.sequences import Chunk
from einloom._engine.speculation import Speculator
from einloom._engine.stepper import Params, Stepper
from einloom._engine.turns import Turns
from einloom._errors import Error
from einloom._ir.builder import eagerly
from einloom._records import record


class Weighted(NamedTuple):
    stepper: Stepper
    params: Params


@record
class EngineSettings:
    cache: CacheSize
    speculates: bool
    draft: Weighted | None = None
    limits: StepLimits = field(default_factory=StepLimits)


class EngineActivity(NamedTuple):
    """As of the last step. The drafted tokens are all that there have been."""

    held_pages: int = 0  # by requests
    idle_pages: int = 0  # kept for reuse
    drafted: int = 0
    accepted: int = 0
    usage: float = 0.0  # the share that requests hold of the pages, windowed pages or slots, whichever is the largest


class Engine:
    """Serves one set of weights, with any adapters on them. Threads may share it."""

    def __init__(self, model: Weighted, settings: EngineSettings, processes: ProcessGroup) -> None:
        self._model, self._settings, self._processes = model, settings, processes
        self._turns = Turns()
        # Any thread, and any finaliser, may append to these two. All the rest belongs to the thread that steps.
        self._arrivals: deque[Request] = deque()
        self._departures: deque[Request] = deque()
        self._present: dict[Request, None] = {}
        self._adapters = AdapterShelf(model.stepper.device)
        self._stepping_in: int | None = None  # a process
        self._is_sound = False
        self.activity = EngineActivity()

    def submit(self, request: Request) -> None:
        """Under MPI it is set aside, until `run_until` awaits it or the caller of `step` says otherwise."""
        request.is_set_aside = self._processes.is_distributed
        if not request.has_ended:
            self._arrivals.append(request)

    def cancel(self, request: Request) -> None:
        """Its pages are free for the next step."""
        if not request.has_ended:
            self._departures.append(request)

    @eagerly()  # the caller may be inside `jit` or `grad`, whose trace is no place for other requests
    def run_until(self, is_done: Callable[[], bool], awaited: Sequence[Request]) -> None:
        """`is_done` must hold at the latest when the `awaited` requests have ended or paused."""
        if not self._processes.is_distributed:
            self._turns.work_until(is_done, self._guarded_step)
            return

        # When threads run and when streams are dropped differs between ranks, so only the caller's requests may count.
        def run_alone() -> None:
            terms = [(request.description(), request.adapter and request.adapter.fingerprint) for request in awaited]
            digest = hashlib.sha256(repr(terms).encode()).hexdigest()[:12]
            self._processes.agree(f"generates for the prompts, options and adapters {digest}")
            self._guarded_step(lambda: self._set_aside_all_but(awaited))
            while not is_done():
                self._guarded_step()

        self._turns.work_until(is_done, run_alone)

    @eagerly()
    def step(self) -> None:
        """For a caller that has the engine to itself. Under MPI, every rank must have submitted and cancelled alike."""
        self._guarded_step()

    def _guarded_step(self, before: Callable[[], None] | None = None) -> None:
        """Ctrl-C, an error or a fork may cut a step short anywhere. The next then starts with an empty cache."""
        if self._stepping_in == os.getpid():
            raise Error("a model cannot generate from within its own step, as a signal handler or a finaliser tried to")
        try:
            self._stepping_in, was_sound, self._is_sound = os.getpid(), self._is_sound, False
            if not was_sound:
                self._start_afresh()
            self._take_arrivals_and_departures()
            if before:
                before()
            self._step()
            self._note_activity()
            self._is_sound = True
        finally:
            self._stepping_in = None

    def _start_afresh(self) -> None:
        settings, cache = self._settings, StateCache(self._settings.cache)
        self._scheduler: Scheduler[Request] = Scheduler(cache, settings.limits)
        self._device_draws = DeviceDraws()
        self._runner, draft = StepRunner(*self._model, cache), None
        if settings.draft:
            draft = DraftModel(StepRunner(*settings.draft, cache, is_draft_model=True), settings.draft.stepper.network)
        vocab = self._model.stepper.network.vocab
        self._speculator = Speculator(draft, vocab, self._processes) if settings.speculates else None
        for request in self._present:
            if request.is_taking_rows and not request.has_ended:
                request.fail(Error("this answer was lost, since another call was interrupted while writing it"))
        self._present = {request: None for request in self._present if not request.has_ended}
        for request in self._present:
            self._scheduler.add(request)

    def _take_arrivals_and_departures(self) -> None:
        """Each leaves its queue last, so that an interruption loses none."""
        while self._arrivals:
            request = self._arrivals[0]
            if not (request.has_ended or request in self._present):
                self._present[request] = None
                self._scheduler.add(request)
            self._arrivals.popleft()
        while self._departures:
            self._dismiss(self._departures[0])
            self._departures.popleft()

    def _dismiss(self, request: Request) -> None:
        request.has_ended = True
        if request in self._present:
            del self._present[request]
            self._scheduler.remove(request)

    def _set_aside_all_but(self, awaited: Sequence[Request]) -> None:
        wanted = set(awaited)
        for request in self._present:
            request.is_set_aside = request not in wanted
            if request.is_set_aside:
                self._scheduler.suspend(request)

    def _step(self) -> None:
        scheduler, speculator = self._scheduler, self._speculator
        if not (chunks := scheduler.plan()):
            return
        if speculator:
            chunks = speculator.with_drafts(chunks, scheduler)
        stack = self._adapters.stack_with(chunk.sequence.adapter for chunk in chunks)
        prediction = self._runner.run(chunks, stack)

        self._draw_ahead(prediction, chunks)
        computed, first_row = {}, 0
        for chunk in chunks:
            real = len(chunk.sequence.tokens)
            computed[chunk.sequence] = _hand_out(chunk, prediction, first_row)
            first_row += chunk.rows
            if chunk.stop > real:
                self._count_drafts(chunk.stop - real, computed[chunk.sequence] - real)
        if speculator:
            speculator.after_step(computed)
        for request, count in computed.items():
            scheduler.cache.advance(request, count)
            if request.has_ended:
                self._dismiss(request)

    def _draw_ahead(self, prediction: Prediction, chunks: Sequence[Chunk[Request]]) -> None:
        first_rows = accumulate((chunk.rows for chunk in chunks), initial=0)
        samplers: dict[int, Sampler] = {}
        streams: dict[int, RowsToDraw] = {}
        for row, chunk in zip(first_rows, chunks):
            if chunk.rows and isinstance(chunk.sequence, Generation):
                samplers[row] = chunk.sequence.sampler
                if stream := samplers[row].plain_draws:
                    streams[row] = RowsToDraw(stream, chunk.rows)
        if prediction.is_remote:
            self._device_draws.draw_ahead(prediction, streams)
        else:
            Sampler.draw_ahead(prediction, samplers)

    def _note_activity(self) -> None:
        cache, so_far = self._scheduler.cache, self.activity
        pool = cache.counted_pages
        self.activity = EngineActivity(pool.held, pool.idle, so_far.drafted, so_far.accepted, cache.usage())

    def _count_drafts(self, drafted: int, accepted: int) -> None:
        so_far = self.activity
        self.activity = so_far._replace(drafted=so_far.drafted + drafted, accepted=so_far.accepted + accepted)


def _hand_out(chunk: Chunk[Request], prediction: Prediction, first_row: int) -> int:
    """Give a request its rows for as long as they follow its real tokens. Gives how many of those are now computed."""
    request, position = chunk.sequence, chunk.stop - chunk.rows
    real, request.is_taking_rows = min(chunk.stop, len(request.tokens)), True
    for row, token in enumerate(chunk.ids[len(chunk.ids) - chunk.rows :], first_row):
        if request.has_ended or token != request.tokens[position]:
            break
        position += 1
        try:
            request.has_ended = not request.take_row(prediction, row)
        except Exception as error:  # such as logits that are not finite, which concern no other request
            request.fail(error)
    request.is_taking_rows = False
    return max(position, real)
