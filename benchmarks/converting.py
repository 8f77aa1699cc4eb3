"""Making a Q4_K_M file, beside llama.cpp's quantiser: the time, the memory, and what each file loses in llama.cpp."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import einloom as el
from benchmarks.divergence import divergence, in_llama_cpp, log_probabilities, passages
from benchmarks.harness import HEADLINE_MODEL, Comparison, megabytes, peak_memory, seconds


def _cost(script: str) -> tuple[float, float]:
    """The seconds and the peak memory of a new process. It runs once, since that takes a minute or so."""
    peaks = []
    return seconds(lambda: peaks.append(peak_memory(script))), peaks[0]


def compare(source: str = HEADLINE_MODEL) -> Iterator[Comparison]:
    plain = el.models.load(source)
    with tempfile.TemporaryDirectory() as scratch:
        whole, ours, theirs = (Path(scratch, f"{name}.gguf") for name in ("whole", "ours", "theirs"))
        plain.save(whole)  # llama.cpp's quantiser needs this first, which its time leaves out
        arguments = ["convert", source, "--quantize", "q4_k_m", "--out", str(ours)]
        our_time, our_peak = _cost(
            f"from einloom._cli.main import einloom; einloom({arguments}, standalone_mode=False)"
        )
        their_time, their_peak = _cost(
            "from pathlib import Path; from benchmarks.gguf_export import requantise; "
            f"requantise(Path({str(whole)!r}), Path({str(theirs)!r}), 'Q4_K_M')"
        )
        yield Comparison("converting 1.7B to q4_k_m", "llama.cpp", [our_time], [their_time], "{:.0f} s".format, None)
        yield Comparison("peak memory of that", "llama.cpp", [our_peak], [their_peak], megabytes, None)

        runners = in_llama_cpp(ours), in_llama_cpp(theirs)
        losses: tuple[list[float], list[float]] = [], []
        for ids in passages(plain.tokenizer):
            exact = log_probabilities(plain.logits([ids]).numpy()[0])
            for lost, logits in zip(losses, runners):
                lost.append(divergence(exact, logits(ids)))
        yield Comparison("KL divergence of that file", "llama.cpp", *losses, "{:.4f}".format, 0.91)
