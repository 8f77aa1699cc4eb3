"""Interleaved timing. A machine's speed drifts, so only the ratio within each round counts."""

from __future__ import annotations

import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADLINE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PREFILLED = 512
DECODED = 64
_SETTLE_SECONDS = 0.3  # for the other side's threads to stop spinning
_unused_seeds = itertools.count(1000)

Generate = Callable[[list[int], int], object]


@dataclass
class Comparison:
    work: str
    peer: str
    ours: list[float]  # seconds, or another cost, for each round
    theirs: list[float]
    show: Callable[[float], str]
    goal: float | None
    limit: float | None = None  # the seconds that the machine's compute rate or bandwidth allows

    def __str__(self) -> str:
        ratios = sorted(theirs / ours for ours, theirs in zip(self.ours, self.theirs))
        ratio = statistics.median(ratios)
        ours, theirs = [self.show(statistics.median(side)) for side in (self.ours, self.theirs)]
        goal = "" if self.goal is None else f"{self.goal}×" + " (short)" * (ratio < self.goal)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        share = "" if self.limit is None else f"{self.limit / statistics.median(self.ours):.0%}"
        return f"| {self.work} | {ours} | {self.peer}, {theirs} | {ratio:.2f}× ({spread}) | {goal} | {share} |"


def not_applicable(work: str) -> str:
    return f"| {work} | not applicable: this CPU has no bfloat16 instructions | | | | |"


def prompt(length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(1000, 20000, length).tolist()


def new_prompt(length: int) -> list[int]:
    """One of which no cache holds any part."""
    return prompt(length, next(_unused_seeds))


def require_alike(logits: np.ndarray, others: np.ndarray) -> None:
    """For formats that round differently, so that the tokens may part ways."""
    assert np.corrcoef(logits, others)[0, 1] > 0.99, "the two disagree on the logits"


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def prefill_seconds(generate: Generate, length: int = PREFILLED) -> float:
    return seconds(lambda: generate(new_prompt(length), 1))


def decode_seconds(generate: Generate) -> float:
    """For the tokens after the first, which belongs to the prompt."""
    return seconds(lambda: generate(new_prompt(16), DECODED + 1)) - seconds(lambda: generate(new_prompt(16), 1))


def interleave(ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> tuple[list[float], list[float]]:
    """Each function measures itself. One round is thrown away, and the two take turns going first."""
    results: tuple[list[float], list[float]] = [], []
    for number in range(rounds + 1):
        for side in (0, 1) if number % 2 else (1, 0):
            time.sleep(_SETTLE_SECONDS)
            results[side].append((ours, theirs)[side]())
    return results[0][1:], results[1][1:]


def rate(amount: float, unit: str) -> Callable[[float], str]:
    return lambda elapsed: f"{amount / elapsed:,.0f} {unit}"


def milliseconds(elapsed: float) -> str:
    return f"{elapsed * 1e3:,.1f} ms"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def peak_memory(script: str) -> float:
    """The most resident memory, in bytes, of a new Python process that runs `script`."""
    # Not getrusage, whose peak starts from that of the process which forked it.
    report = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    done = subprocess.run([sys.executable, "-c", script + report], capture_output=True, text=True, check=True)
    return 1024 * float(done.stdout.split()[-1])
