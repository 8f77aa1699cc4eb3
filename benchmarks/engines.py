"""Decoding and prefill against llama.cpp, on the small model."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from benchmarks import llama, workloads
from benchmarks.harness import DECODED, MODEL, PREFILLED, Comparison, decode_seconds, interleave, prefill_seconds, rate

_DECODE_GOALS = {"F16": 1.05, "Q8_0": 1.4, "Q4_0": 1.4}
_PREFILL_GOALS = {"F32": 1.5, "Q8_0": 2}


def compare() -> Iterator[Comparison]:
    for kind in _DECODE_GOALS | _PREFILL_GOALS:
        with llama.both(MODEL, kind) as (model, peer):
            if kind in _DECODE_GOALS:
                yield decode(f"decode, {kind}", model, peer, kind, _DECODE_GOALS[kind])
            if kind in _PREFILL_GOALS:
                yield prefill(f"prefill {PREFILLED}, {kind}", model, peer, kind, _PREFILL_GOALS[kind])


def _timed(measure, model, peer: llama.Peer) -> tuple[list[float], list[float]]:
    def ours(ids: list[int], count: int) -> None:
        model.generate(ids, max_tokens=count, ignore_eos=True)

    return interleave(lambda: measure(ours), lambda: measure(peer.generate), rounds=7)


def decode(work: str, model, peer: llama.Peer, kind: str, goal: float | None = None) -> Comparison:
    timings, limit = _timed(decode_seconds, model, peer), workloads.decoding(model, kind, DECODED, 16)
    return Comparison(work, "llama.cpp", *timings, rate(DECODED, "tok/s"), goal, limit)


def prefill(
    work: str, model, peer: llama.Peer, kind: str, goal: float | None = None, length: int = PREFILLED
) -> Comparison:
    timings = _timed(partial(prefill_seconds, length=length), model, peer)
    limit = workloads.forward(model, kind, 1, length)
    return Comparison(work, "llama.cpp", *timings, rate(length, "tok/s"), goal, limit)
