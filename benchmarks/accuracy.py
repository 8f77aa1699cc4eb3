"""What each narrow format loses against float32, beside a peer's loss for that format on the same text."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import einloom as el
from benchmarks import files
from benchmarks.divergence import Logits, divergence, in_llama_cpp, log_probabilities, passages
from benchmarks.gguf_export import export
from benchmarks.harness import HEADLINE_MODEL, MODEL, Comparison

_HEADLINE_MIXES = ("Q4_K_M", "Q4_0", "Q8_0")
_OTHER_MIXES = ("Q2_K", "Q3_K_M", "Q4_1", "Q5_0", "Q5_1", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS")


def _in_pytorch() -> Logits:
    peer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).requires_grad_(False)
    return lambda ids: peer(torch.tensor([ids])).logits[0].float().numpy()


def _measuring(source: str) -> Callable[[object, Logits], tuple[list[float], list[float]]]:
    """Gives each side's divergence from the float32 model, for each passage."""
    plain = el.models.load(source)
    texts = passages(plain.tokenizer)
    exact = [log_probabilities(plain.logits([ids]).numpy()[0]) for ids in texts]

    def losses(model, peer: Logits) -> tuple[list[float], list[float]]:
        ours = [divergence(wanted, model.logits([ids]).numpy()[0]) for ids, wanted in zip(texts, exact)]
        return ours, [divergence(wanted, peer(ids)) for ids, wanted in zip(texts, exact)]

    return losses


def _on_the_same_file(work: str, losses: Callable, path: Path) -> Comparison:
    lost = losses(el.models.load(path), in_llama_cpp(path))
    return Comparison(f"KL divergence, {work}", "llama.cpp", *lost, "{:.4f}".format, 0.91)


def compare() -> Iterator[Comparison]:
    losses = _measuring(HEADLINE_MODEL)
    for kind in _HEADLINE_MIXES:
        yield _on_the_same_file(f"1.7B {kind}", losses, files.mixed(HEADLINE_MODEL, kind))

    losses = _measuring(MODEL)
    for kind in _OTHER_MIXES:
        yield _on_the_same_file(kind, losses, files.mixed(MODEL, kind))
    with tempfile.TemporaryDirectory() as scratch:  # llama.cpp's quantiser gives this type only to experts
        path = export(el.models.load(MODEL)._checkpoint.folder, Path(scratch, "model.gguf"), "MXFP4")
        yield _on_the_same_file("MXFP4", losses, path)
    for format_ in ("q8_0", "q4_0"):
        lost = losses(el.models.load(MODEL, quantize=format_), in_llama_cpp(files.mixed(MODEL, format_.upper())))
        yield Comparison(f'KL divergence, `quantize="{format_}"`', "llama.cpp", *lost, "{:.4f}".format, 0.91)
    lost = losses(el.models.load(MODEL, precision="bfloat16"), _in_pytorch())
    yield Comparison("KL divergence, bfloat16", "Transformers", *lost, "{:.5f}".format, None)
