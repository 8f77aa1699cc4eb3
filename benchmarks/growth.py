"""What happens as the model, the context, the batch and the program grow."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from functools import partial

import numpy as np

import einloom as el
from benchmarks import engines, llama
from benchmarks.harness import LARGER_MODEL, MODEL, PREFILLED, Comparison, interleave, peak_memory, seconds
from einloom._backends.cpu.runtime import loader

_ATTENTION = """
import einloom as el
q = el.ones((12, {}, 64))
el.jit(el.grad(lambda q: el.nn.attention(q, q, q, causal=True).sum()))(q)
"""


def _context_and_batch(kind: str) -> Iterator[Comparison]:
    with llama.both(MODEL, kind, engines.ROOM_FOR_LONG_CONTEXT) as (model, peer):
        decoding = engines.Decoding(model, kind)
        yield decoding.after_long_context(f"decode after {engines.LONG_CONTEXT:,} tokens, {kind}", peer, MODEL)
        yield decoding.together(f"decode {engines.STREAMS} prompts together, {kind}", peer)


def _attention_memory() -> Comparison:
    """Growth of the peak over that of a process with a short input, which is all start-up."""
    base = peak_memory(_ATTENTION.format(256))
    long, short = ([(peak_memory(_ATTENTION.format(length)) - base) / (length - 256)] for length in (16384, 4096))
    work = "attention and its gradient, memory a token at 16,384"
    return Comparison(work, "at 4,096", long, short, lambda size: f"{size / 1e3:.1f} kB", None)


def _seconds_to_compile(operations: int) -> float:
    """For each operation, of a chain whose kernels nearly all differ, with nothing cached."""
    rng, functions = np.random.default_rng(0), (el.tanh, el.abs, el.nn.relu, el.nn.sigmoid, el.exp)

    def chain(x, w):
        for _ in range(operations // 20):
            x = x @ w if rng.random() < 0.5 else x - x.max(-1, keepdims=True)
            for function in rng.choice(functions, 6):
                x = function(x * rng.random()) - rng.random()
        return x

    loader._recent.clear()
    with tempfile.TemporaryDirectory() as os.environ["EINLOOM_CACHE"]:
        return seconds(lambda: el.jit(chain)(el.ones((16, 64)), el.eye(64))) / operations


def compare() -> Iterator[Comparison]:
    for kind in ("F16", "Q8_0"):
        with llama.both(LARGER_MODEL, kind) as (model, peer):
            yield engines.decode(f"SmolLM2-360M decode, {kind}", model, peer, kind)
            yield engines.prefill(f"SmolLM2-360M prefill {PREFILLED}, {kind}", model, peer, kind)
        yield from _context_and_batch(kind)
    yield _attention_memory()
    timings = interleave(partial(_seconds_to_compile, 10_000), partial(_seconds_to_compile, 1000), rounds=1)
    yield Comparison("compiling, an operation of 10,000", "of 1,000", *timings, lambda s: f"{s * 1e3:.2f} ms", None)
