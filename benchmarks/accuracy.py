"""What each quantised format loses against float32, beside llama.cpp's loss for that format on the same text."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np

import einloom as el
from benchmarks.gguf_export import export, requantise
from benchmarks.harness import MODEL, Comparison

_PASSAGES, _TOKENS = 8, 512


def _log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _divergence(exact: np.ndarray, logits: np.ndarray) -> float:
    return float((np.exp(exact) * (exact - _log_probabilities(logits))).sum(-1).mean())


def compare() -> Iterator[Comparison]:
    plain = el.models.load(MODEL)
    texts = [topics[name] for name in sorted(topics) if len(topics[name]) > 8 * _TOKENS][:_PASSAGES]
    passages = [plain.tokenizer.encode(text)[:_TOKENS] for text in texts]
    with tempfile.TemporaryDirectory() as scratch:
        whole = export(plain._checkpoint.folder, Path(scratch, "whole.gguf"))
        for format_ in ("q8_0", "q4_0"):
            file = requantise(whole, Path(scratch, f"{format_}.gguf"), format_.upper())
            peer = llama_cpp.Llama(str(file), n_ctx=_TOKENS, logits_all=True, flash_attn=True, verbose=False)
            model, ours, theirs = el.models.load(MODEL, quantize=format_), [], []
            for ids in passages:
                exact = _log_probabilities(plain.logits([ids]).numpy()[0])
                peer.reset()
                peer.eval(ids)
                ours.append(_divergence(exact, model.logits([ids]).numpy()[0]))
                theirs.append(_divergence(exact, peer.scores[: len(ids)]))
            yield Comparison(f"KL divergence, {format_}", "llama.cpp", ours, theirs, "{:.4f}".format, 0.91)
