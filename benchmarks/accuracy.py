"""What each narrow format loses against float32, beside a peer's loss for that format on the same text."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import einloom as el
from benchmarks.divergence import Logits, divergence, in_llama_cpp, log_probabilities, passages
from benchmarks.gguf_export import export, requantise
from benchmarks.harness import MODEL, Comparison


def _in_pytorch() -> Logits:
    peer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).requires_grad_(False)
    return lambda ids: peer(torch.tensor([ids])).logits[0].float().numpy()


def compare() -> Iterator[Comparison]:
    plain = el.models.load(MODEL)

    def losses(model, peer: Logits) -> tuple[list[float], list[float]]:
        ours, theirs = [], []
        for ids in passages(plain.tokenizer):
            exact = log_probabilities(plain.logits([ids]).numpy()[0])
            ours.append(divergence(exact, model.logits([ids]).numpy()[0]))
            theirs.append(divergence(exact, peer(ids)))
        return ours, theirs

    lost = losses(el.models.load(MODEL, precision="bfloat16"), _in_pytorch())
    yield Comparison("KL divergence, bfloat16", "Transformers", *lost, "{:.5f}".format, None)
    with tempfile.TemporaryDirectory() as scratch:
        whole = export(plain._checkpoint.folder, Path(scratch, "whole.gguf"))
        for format_ in ("q8_0", "q4_0"):
            file = requantise(whole, Path(scratch, f"{format_}.gguf"), format_.upper())
            lost = losses(el.models.load(MODEL, quantize=format_), in_llama_cpp(file))
            yield Comparison(f"KL divergence, {format_}", "llama.cpp", *lost, "{:.4f}".format, 0.91)
