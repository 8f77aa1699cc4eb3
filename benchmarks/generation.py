"""Prefill and decoding against Transformers on PyTorch, both in float32 and both through `generate`."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM

import einloom as el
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
)


def compare(device: str = "cpu", peer_device: str = "cpu") -> Iterator[Comparison]:
    model = el.models.load(MODEL, device=device)
    peer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(peer_device)
    peer.generation_config.eos_token_id = None

    def ours(ids: list[int], count: int) -> list[int]:
        return model.generate(ids, max_tokens=count, ignore_eos=True).tokens

    @torch.inference_mode()
    def theirs(ids: list[int], count: int) -> list[int]:
        given = torch.tensor([ids], device=peer_device)
        return peer.generate(given, max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()

    for length, count in ((16, DECODED + 1), (PREFILLED, 1)):
        assert ours(prompt(length), count) == theirs(prompt(length), count), "the two disagree on the tokens"
    timings = interleave(lambda: decode_seconds(ours), lambda: decode_seconds(theirs), rounds=5)
    yield Comparison("decode", "Transformers", *timings, rate(DECODED, "tok/s"), goal=4)
    timings = interleave(lambda: prefill_seconds(ours), lambda: prefill_seconds(theirs), rounds=7)
    yield Comparison(f"prefill {PREFILLED}", "Transformers", *timings, rate(PREFILLED, "tok/s"), goal=1.5)
