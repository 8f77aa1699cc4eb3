"""SmolLM2-1.7B in llama.cpp's own mixes: prefill, decoding and memory, beside llama.cpp on the same file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import engines, files, llama
from benchmarks.harness import DECODED, HEADLINE_MODEL, Comparison, megabytes, peak_memory

_PREFILLED, _STEPS = 256, 32
_BEYOND_THE_FILE = 350e6


class _Goals(NamedTuple):
    prefill: float
    decode: float


_GOALS = {"Q4_K_M": _Goals(2.0, 1.15), "Q4_0": _Goals(2.3, 1.1), "Q8_0": _Goals(3.2, 1.3)}

_OUR_RUN = """
import os, tempfile
import einloom as el
with tempfile.TemporaryDirectory() as os.environ["EINLOOM_CACHE"]:
    el.models.load({path!r}).generate(list(range(1000, 1000 + {prompt})), {count}, ignore_eos=True)
"""
_THEIR_RUN = """
import llama_cpp
peer = llama_cpp.Llama({path!r}, n_ctx=512, flash_attn=True, verbose=False)
peer(list(range(1000, 1000 + {prompt})), max_tokens={count}, temperature=0)
"""


def compare() -> Iterator[Comparison]:
    for kind, goals in _GOALS.items():
        with llama.opened(files.mixed(HEADLINE_MODEL, kind), engines.ROOM_FOR_LONG_CONTEXT) as (model, peer):
            yield engines.prefill(f"1.7B {kind}, prefill {_PREFILLED}", model, peer, kind, goals.prefill, _PREFILLED)
            yield engines.decode(f"1.7B {kind}, decode", model, peer, kind, goals.decode)
            if kind == "Q4_K_M":
                yield from _context_and_batch(f"1.7B {kind}", engines.Decoding(model, kind, steps=_STEPS), peer)
    yield from _memory(files.mixed(HEADLINE_MODEL, "Q4_K_M"))


def _context_and_batch(name: str, decoding: engines.Decoding, peer: llama.Peer) -> Iterator[Comparison]:
    yield decoding.after_long_context(f"{name}, decode after {engines.LONG_CONTEXT:,} tokens", peer, HEADLINE_MODEL)
    yield decoding.together(f"{name}, {engines.STREAMS} streams", peer)


def _memory(path: Path) -> Iterator[Comparison]:
    scripts = [script.format(path=str(path), prompt=_PREFILLED, count=DECODED) for script in (_OUR_RUN, _THEIR_RUN)]
    ours, theirs = ([peak_memory(script)] for script in scripts)
    yield Comparison("1.7B Q4_K_M, peak memory", "llama.cpp", ours, theirs, megabytes, None)
    yield Comparison("the same", "the file + 350 MB", ours, [path.stat().st_size + _BEYOND_THE_FILE], megabytes, 1)
