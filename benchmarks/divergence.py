"""How far one model's predictions are from another's, on the same English text."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np

_PASSAGES, _TOKENS = 8, 512

Logits = Callable[[list[int]], np.ndarray]


def passages(tokenizer) -> list[list[int]]:
    texts = [topics[name] for name in sorted(topics) if len(topics[name]) > 8 * _TOKENS][:_PASSAGES]
    return [tokenizer.encode(text)[:_TOKENS] for text in texts]


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(exact: np.ndarray, logits: np.ndarray) -> float:
    return float((np.exp(exact) * (exact - log_probabilities(logits))).sum(-1).mean())


def in_llama_cpp(file: Path) -> Logits:
    peer = llama_cpp.Llama(str(file), n_ctx=_TOKENS, logits_all=True, flash_attn=True, verbose=False)

    def logits(ids: list[int]) -> np.ndarray:
        peer.reset()
        peer.eval(ids)
        return peer.scores[: len(ids)]

    return logits
