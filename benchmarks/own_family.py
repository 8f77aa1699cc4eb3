"""A Llama from a user's file against the built-in one."""

from __future__ import annotations

import runpy
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import einloom as el
from benchmarks.harness import DECODED, MODEL, PREFILLED, Comparison, decode_seconds, interleave, prefill_seconds, rate

_EXAMPLE = Path(__file__).parents[1] / "examples" / "llama_family.py"


def compare() -> Iterator[Comparison]:
    built_in = el.models.load(MODEL, "q8_0", speculate=False)
    runpy.run_path(str(_EXAMPLE))
    own = el.models.load(MODEL, "q8_0", speculate=False)
    assert "MyLlama" in repr(own) and own.generate([1, 2], 20).tokens == built_in.generate([1, 2], 20).tokens
    for work, measure, tokens in (("decode", decode_seconds, DECODED), ("prefill", prefill_seconds, PREFILLED)):
        sides = [partial(measure, partial(model.generate, ignore_eos=True)) for model in (own, built_in)]
        timings = interleave(*sides, rounds=41)
        yield Comparison(f"a user's Llama, {work}, Q8_0", "the built-in one", *timings, rate(tokens, "tok/s"), 0.95)
