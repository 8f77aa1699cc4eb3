"""Embedding and reranking, from text to result, against sentence-transformers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

import einloom as el
from benchmarks.harness import Comparison, interleave, milliseconds, seconds

_EMBEDDER, _RERANKER = "answerdotai/ModernBERT-base", "cross-encoder/ms-marco-MiniLM-L6-v2"
_QUERY = "How does a program find the modules that it imports?"
# The peer pads each batch, so on a CPU it is at its fastest with far smaller ones than its default.
_BATCHES = {"sentence-transformers": 32, "in batches of 2": 2}


def compare() -> Iterator[Comparison]:
    yield from _embedding(passages(64))
    yield from _reranking(passages(100))


def passages(count: int) -> list[str]:
    """Paragraphs of Python's own manual, of 30 to 150 words each, as in a collection for search."""
    paragraphs = (words for topic in topics.values() for part in topic.split("\n\n") if (words := part.split()))
    fitting = sorted({" ".join(words) for words in paragraphs if 30 <= len(words) <= 150})
    return [fitting[index] for index in np.random.default_rng(0).choice(len(fitting), count, replace=False)]


def _embedding(texts: list[str]) -> Iterator[Comparison]:
    model, peer = el.models.load(_EMBEDDER), SentenceTransformer(_EMBEDDER, device="cpu")
    work = f"ModernBERT-base, embedding {len(texts)} passages"
    return _against_peer(work, partial(model.embed, texts), partial(peer.encode, texts), rounds=5)


def _reranking(texts: list[str]) -> Iterator[Comparison]:
    model, peer = el.models.load(_RERANKER), CrossEncoder(_RERANKER, device="cpu")
    pairs, work = [(_QUERY, text) for text in texts], f"ms-marco-MiniLM-L6-v2, reranking {len(texts)} passages"
    return _against_peer(work, partial(model.rerank, _QUERY, texts), partial(peer.predict, pairs), rounds=9)


def _against_peer(
    work: str, ours: Callable[[], np.ndarray], theirs: Callable[..., np.ndarray], rounds: int
) -> Iterator[Comparison]:
    np.testing.assert_allclose(ours(), theirs(), atol=1e-3, err_msg="the two disagree")
    for peer, size in _BATCHES.items():
        timings = interleave(partial(seconds, ours), partial(seconds, partial(theirs, batch_size=size)), rounds)
        yield Comparison(work, peer, *timings, milliseconds, goal=2)
