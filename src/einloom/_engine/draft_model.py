"""Drafts from a smaller model.

Its keys and values are further layers of the same pages, so reuse and eviction cover them too. It must only have read
a page by the time that the page is published. Its recurrent states have slots of their own.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TypeVar

from einloom._engine.device_draws import DeviceDraws, RowsToDraw
from einloom._engine.requests import Generation, Request
from einloom._engine.runner import StepRunner
from einloom._engine.sequences import Chunk
from einloom._engine.stepper import NO_TOKEN, Network
from einloom._ops.paged import PAGE

_TOKENS_IN_A_STEP = 512

R = TypeVar("R", bound=Request)


class DraftModel:
    def __init__(self, runner: StepRunner, network: Network) -> None:
        self._runner, self._vocab, self._context_length = runner, network.vocab, network.context_length
        self._device_draws = DeviceDraws()

    def draft(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        """Up to so many tokens for each. It draws with the keys that the model will, which makes them agree more."""
        drafts: dict[Generation, list[int]] = {request: [] for request in counts}
        draws = {request: copy.copy(request.sampler.draws) for request in counts}
        chunks = [self._unread(request, len(request.tokens), rows=1) for request in counts]
        while chunks := [chunk for chunk in chunks if chunk.stop <= self._context_length]:
            prediction, following = self._runner.run(chunks), []
            if prediction.is_remote:
                streams = enumerate(draws[chunk.sequence] for chunk in chunks)
                self._device_draws.draw_ahead(prediction, {row: RowsToDraw(own, 1) for row, own in streams if own})
            for row, chunk in enumerate(chunks):
                request, token = chunk.sequence, prediction.likeliest[row]
                request.read_by_draft_model = chunk.stop
                if token == NO_TOKEN:
                    continue
                if own := draws[request]:
                    token = own.draw_row(prediction, row)
                drafts[request].append(token)
                if len(drafts[request]) < counts[request]:
                    following.append(Chunk(request, chunk.stop, [token], rows=1))
            chunks = following
        return drafts

    def follow(self, computed: Mapping[Request, int]) -> None:
        """After a step that leaves so many tokens in each request's pages, and before those are published."""
        behind: list[Chunk[Request]] = []
        for request, count in computed.items():
            request.read_by_draft_model = self._without_rejected_drafts(request, count)
            stop = min(count, self._context_length)
            if request.read_by_draft_model < stop // PAGE * PAGE:
                behind.append(self._unread(request, stop, rows=0))
                request.read_by_draft_model = stop
        while behind:
            together = [behind.pop()]
            while behind and sum(len(chunk.ids) for chunk in (*together, behind[-1])) <= _TOKENS_IN_A_STEP:
                together.append(behind.pop())
            self._runner.run(together)

    def _without_rejected_drafts(self, request: Request, accepted: int) -> int:
        real = max(accepted, len(request.tokens) - 1)  # it may be ahead of a model that is replaying
        routes = self._runner.routes
        return routes.rewind(request, real) if routes else min(request.read_by_draft_model, real)

    def _unread(self, request: R, stop: int, rows: int) -> Chunk[R]:
        """Models of one family pad their vocabularies to different sizes."""
        start = request.read_by_draft_model
        return Chunk(request, start, [min(token, self._vocab - 1) for token in request.tokens[start:stop]], rows)
