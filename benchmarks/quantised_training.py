"""LoRA on a large model's Q4_K_M file, against the same on its 16-bit weights."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import einloom as el
from benchmarks.harness import HEADLINE_MODEL, Comparison, interleave, megabytes, peak_memory, rate, seconds
from benchmarks.steppers import Step, stepper_on_ids

TOKENS = 512
_MOST_BYTES = 3e9


def step_on(source: str) -> Step:
    ids = np.random.default_rng(0).integers(1000, 20000, (1, TOKENS + 1))
    return stepper_on_ids(el.models.load(source), ids, lr=1e-6)


def compare() -> Iterator[Comparison]:
    from benchmarks.files import mixed

    sources = str(mixed(HEADLINE_MODEL, "Q4_K_M")), HEADLINE_MODEL
    ours, theirs = map(step_on, sources)
    np.testing.assert_allclose(ours()["loss"], theirs()["loss"], rtol=0.02)
    timings = interleave(partial(seconds, ours), partial(seconds, theirs), rounds=3)
    yield Comparison(f"LoRA on 1.7B Q4_K_M, {TOKENS} tokens", "in bfloat16", *timings, rate(TOKENS, "tok/s"), goal=1)
    script = f"from benchmarks.quantised_training import *\nstep = step_on({sources[0]!r})\nfor _ in range(3): step()"
    yield Comparison("its peak memory", "the goal", [peak_memory(script)], [_MOST_BYTES], megabytes, goal=1)
