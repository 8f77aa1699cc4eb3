"""What each narrow format loses against float32, beside a peer's loss for that format on the same text."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np
import torch
from transformers import AutoModelForCausalLM

import einloom as el
from benchmarks.gguf_export import export, requantise
from benchmarks.harness import MODEL, Comparison

_PASSAGES, _TOKENS = 8, 512

Logits = Callable[[list[int]], np.ndarray]


def _log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _divergence(exact: np.ndarray, logits: np.ndarray) -> float:
    return float((np.exp(exact) * (exact - _log_probabilities(logits))).sum(-1).mean())


def _in_llama_cpp(file: Path) -> Logits:
    peer = llama_cpp.Llama(str(file), n_ctx=_TOKENS, logits_all=True, flash_attn=True, verbose=False)

    def logits(ids: list[int]) -> np.ndarray:
        peer.reset()
        peer.eval(ids)
        return peer.scores[: len(ids)]

    return logits


def _in_pytorch() -> Logits:
    peer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).requires_grad_(False)
    return lambda ids: peer(torch.tensor([ids])).logits[0].float().numpy()


def compare() -> Iterator[Comparison]:
    plain = el.models.load(MODEL)
    texts = [topics[name] for name in sorted(topics) if len(topics[name]) > 8 * _TOKENS][:_PASSAGES]

    def losses(model, peer: Logits) -> tuple[list[float], list[float]]:
        ours, theirs = [], []
        for ids in (plain.tokenizer.encode(text)[:_TOKENS] for text in texts):
            exact = _log_probabilities(plain.logits([ids]).numpy()[0])
            ours.append(_divergence(exact, model.logits([ids]).numpy()[0]))
            theirs.append(_divergence(exact, peer(ids)))
        return ours, theirs

    lost = losses(el.models.load(MODEL, precision="bfloat16"), _in_pytorch())
    yield Comparison("KL divergence, bfloat16", "Transformers", *lost, "{:.5f}".format, None)
    with tempfile.TemporaryDirectory() as scratch:
        whole = export(plain._checkpoint.folder, Path(scratch, "whole.gguf"))
        for format_ in ("q8_0", "q4_0"):
            file = requantise(whole, Path(scratch, f"{format_}.gguf"), format_.upper())
            lost = losses(el.models.load(MODEL, quantize=format_), _in_llama_cpp(file))
            yield Comparison(f"KL divergence, {format_}", "llama.cpp", *lost, "{:.4f}".format, 0.91)
