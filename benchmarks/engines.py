"""Decoding and prefill against llama.cpp: the ways to time them, and the rows of the small model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from benchmarks import llama, workloads
from benchmarks.harness import (
    DECODED,
    MODEL,
    PREFILLED,
    Comparison,
    decode_seconds,
    interleave,
    prefill_seconds,
    prompt,
    rate,
    seconds,
)

STREAMS = 8
LONG_CONTEXT = 4096
ROOM_FOR_LONG_CONTEXT = LONG_CONTEXT + 256
_SHORT_CONTEXT = 17  # a whole page, which stays in einloom's cache, and the token that each round starts from
_ROOM_FOR_SHORT_CONTEXT = 256
_ROUNDS = 7
_DECODE_GOALS = {"F16": 1.05, "Q8_0": 1.4, "Q4_0": 1.4}
_PREFILL_GOALS = {"F32": 1.5, "Q8_0": 2}


def compare() -> Iterator[Comparison]:
    for kind in _DECODE_GOALS | _PREFILL_GOALS:
        with llama.both(MODEL, kind) as (model, peer):
            if kind in _DECODE_GOALS:
                yield decode(f"decode, {kind}", model, peer, kind, _DECODE_GOALS[kind])
            if kind in _PREFILL_GOALS:
                yield prefill(f"prefill {PREFILLED}, {kind}", model, peer, kind, _PREFILL_GOALS[kind])


def _timed(measure, model, peer: llama.Peer, rounds: int = _ROUNDS) -> tuple[list[float], list[float]]:
    def ours(ids: list[int], count: int) -> None:
        model.generate(ids, max_tokens=count, ignore_eos=True)

    return interleave(lambda: measure(ours), lambda: measure(peer.generate), rounds)


def decode(work: str, model, peer: llama.Peer, kind: str, goal: float | None = None) -> Comparison:
    timings, limit = _timed(decode_seconds, model, peer), workloads.decoding(model, kind, DECODED, 16)
    return Comparison(work, "llama.cpp", *timings, rate(DECODED, "tok/s"), goal, limit)


def prefill(
    work: str,
    model,
    peer: llama.Peer,
    kind: str,
    goal: float | None = None,
    length: int = PREFILLED,
    rounds: int = _ROUNDS,
) -> Comparison:
    timings = _timed(partial(prefill_seconds, length=length), model, peer, rounds)
    limit = workloads.forward(model, kind, 1, length)
    return Comparison(work, "llama.cpp", *timings, rate(length, "tok/s"), goal, limit)


class Decoding(NamedTuple):
    """Decoding after prompts that each side reads once, and then keeps in its cache as a chat does."""

    model: Any
    kind: str
    goal: float | None = None
    steps: int = DECODED
    rounds: int = 5

    def after_long_context(self, work: str, peer: llama.Peer, source: str) -> Comparison:
        """`source` is the model from which the file was made."""
        ids = prompt(LONG_CONTEXT)
        peer.recall(ids, source)
        return self._compared(work, peer, [ids])

    def together(self, work: str, peer: llama.Peer, streams: int = STREAMS) -> Comparison:
        prompts = [prompt(_SHORT_CONTEXT, number) for number in range(streams)]
        with closing(llama.Peer(peer.path, _ROOM_FOR_SHORT_CONTEXT, streams)) as in_rows:
            in_rows.next_logits(prompts)
            return self._compared(work, in_rows, prompts)

    def _compared(self, work: str, peer: llama.Peer, prompts: list[list[int]]) -> Comparison:
        context, last_tokens = len(prompts[0]), [ids[-1:] for ids in prompts]

        def ours(count: int) -> None:
            self.model.generate(prompts, count, ignore_eos=True)

        def theirs(count: int) -> None:
            peer.generate_rows(last_tokens, count, context - 1)

        timings = interleave(partial(self._after_the_first, ours), partial(self._after_the_first, theirs), self.rounds)
        limit = workloads.decoding(self.model, self.kind, self.steps, context, len(prompts))
        return Comparison(work, "llama.cpp", *timings, rate(len(prompts) * self.steps, "tok/s"), self.goal, limit)

    def _after_the_first(self, generate: Callable[[int], None]) -> float:
        return seconds(lambda: generate(self.steps + 1)) - seconds(lambda: generate(1))
