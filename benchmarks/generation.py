"""Prefill and decoding against Transformers on PyTorch, at the same precision and both through `generate`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from transformers import AutoModelForCausalLM

import einloom as el
from benchmarks import limits, workloads
from benchmarks.harness import (
    DECODED,
    MODEL,
    PREFILLED,
    Comparison,
    Generate,
    decode_seconds,
    interleave,
    not_applicable,
    prefill_seconds,
    prompt,
    rate,
    require_alike,
)


def _generators(precision: str) -> tuple[object, Generate, Generate]:
    model = el.models.load(MODEL, precision=precision, speculate=False)
    peer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, precision))
    peer.generation_config.eos_token_id = None

    def ours(ids: list[int], count: int) -> list[int]:
        return model.generate(ids, max_tokens=count, ignore_eos=True).tokens

    @torch.inference_mode()
    def theirs(ids: list[int], count: int) -> list[int]:
        given = torch.tensor([ids])
        return peer.generate(given, max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()

    with torch.inference_mode():
        logits = peer(torch.tensor([prompt(PREFILLED)])).logits[0, -1].float().numpy()
    require_alike(model.logits([prompt(PREFILLED)]).numpy()[0, -1], logits)
    return model, ours, theirs


def _in_float32() -> Iterator[Comparison]:
    model, ours, theirs = _generators("float32")
    for length, count in ((16, DECODED + 1), (PREFILLED, 1)):
        assert ours(prompt(length), count) == theirs(prompt(length), count), "the two disagree on the tokens"
    timings = interleave(lambda: decode_seconds(ours), lambda: decode_seconds(theirs), rounds=5)
    limit = workloads.decoding(model, "F16", DECODED, 16)
    yield Comparison("decode, float32", "Transformers", *timings, rate(DECODED, "tok/s"), 4, limit)
    yield _prefill("float32", ours, theirs, 1.5, partial(workloads.forward, model, "F32"))


def _prefill(precision: str, ours: Generate, theirs: Generate, goal: float, limit: Callable[..., float]) -> Comparison:
    timings = interleave(lambda: prefill_seconds(ours), lambda: prefill_seconds(theirs), rounds=7)
    work = f"prefill {PREFILLED}, {precision}"
    return Comparison(work, "Transformers", *timings, rate(PREFILLED, "tok/s"), goal, limit(1, PREFILLED))


def compare() -> Iterator[Comparison | str]:
    yield from _in_float32()
    if not limits.has_bfloat16():
        yield not_applicable(f"prefill {PREFILLED}, bfloat16")
        return
    model, ours, theirs = _generators("bfloat16")
    yield _prefill("bfloat16", ours, theirs, 1.25, partial(workloads.forward, model, "BF16"))
