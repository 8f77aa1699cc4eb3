"""Decoding and prefill against llama.cpp, both on the very same GGUF file."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import llama_cpp
import numpy as np

import einloom as el
from benchmarks.gguf_export import export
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
from einloom._runtime.host import thread_count

# By the type of every matrix in the file.
_DECODE_GOALS = {"F16": 1.05, "Q8_0": 1.4, "Q4_0": 1.4}
_PREFILL_GOALS = {"F32": 1.5, "Q8_0": 2}


class _Peer:
    def __init__(self, path: Path) -> None:
        threads = {"n_threads": thread_count(), "n_threads_batch": thread_count()}
        self._llama = llama_cpp.Llama(str(path), n_ctx=1024, flash_attn=True, verbose=False, **threads)

    def next_logits(self, ids: list[int]) -> np.ndarray:
        self._llama.eval(ids)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._llama.ctx, -1), (self._llama.n_vocab(),))

    def generate(self, ids: list[int], count: int) -> list[int]:
        """Greedy, without the sampler chain of the Python package, which would slow the peer down."""
        self._llama.reset()
        tokens = [int(self.next_logits(ids).argmax())]
        while len(tokens) < count:
            tokens.append(int(self.next_logits(tokens[-1:]).argmax()))
        return tokens


def compare() -> Iterator[Comparison]:
    folder = el.models.load(MODEL)._checkpoint.folder
    for kind in _DECODE_GOALS | _PREFILL_GOALS:
        with tempfile.TemporaryDirectory() as scratch:
            yield from _on_file(export(folder, Path(scratch, "model.gguf"), kind), kind)


def _on_file(path: Path, kind: str) -> Iterator[Comparison]:
    model, peer = el.models.load(path), _Peer(path)
    likeness = np.corrcoef(model.logits([prompt(16)]).numpy()[0, -1], peer.next_logits(prompt(16)))[0, 1]
    assert likeness > 0.99, "the two disagree on the logits"

    def ours(ids: list[int], count: int) -> list[int]:
        return model.generate(ids, max_tokens=count, ignore_eos=True).tokens

    if kind in _DECODE_GOALS:
        timings = interleave(lambda: decode_seconds(ours), lambda: decode_seconds(peer.generate), rounds=7)
        yield Comparison(f"decode, {kind}", "llama.cpp", *timings, rate(DECODED, "tok/s"), _DECODE_GOALS[kind])
    if kind in _PREFILL_GOALS:
        timings = interleave(lambda: prefill_seconds(ours), lambda: prefill_seconds(peer.generate), rounds=7)
        work = f"prefill {PREFILLED}, {kind}"
        yield Comparison(work, "llama.cpp", *timings, rate(PREFILLED, "tok/s"), _PREFILL_GOALS[kind])
