"""Embedding and reranking, from text to result, against sentence-transformers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

import einloom as el
from benchmarks.harness import Comparison, interleave, milliseconds, seconds

_EMBEDDER, _RERANKER = "answerdotai/ModernBERT-base", "cross-encoder/ms-marco-MiniLM-L6-v2"
_QUERY = "How does a program find the modules that it imports?"


def compare() -> Iterator[Comparison]:
    yield embedding()
    yield reranking()


def passages(count: int) -> list[str]:
    """Paragraphs of Python's own manual, of 30 to 150 words each, as in a collection for search."""
    paragraphs = (words for topic in topics.values() for part in topic.split("\n\n") if (words := part.split()))
    fitting = sorted({" ".join(words) for words in paragraphs if 30 <= len(words) <= 150})
    return [fitting[index] for index in np.random.default_rng(0).choice(len(fitting), count, replace=False)]


def _against_peer(
    work: str, ours: Callable[[], np.ndarray], theirs: Callable[[], np.ndarray], rounds: int
) -> Comparison:
    """From text to result, in float32, each with its own default batches."""
    np.testing.assert_allclose(ours(), theirs(), atol=1e-3, err_msg="the two disagree")
    timings = interleave(lambda: seconds(ours), lambda: seconds(theirs), rounds)
    return Comparison(work, "sentence-transformers", *timings, milliseconds, goal=2)


def embedding(count: int = 64, rounds: int = 5) -> Comparison:
    model, peer, texts = el.models.load(_EMBEDDER), SentenceTransformer(_EMBEDDER, device="cpu"), passages(count)
    work = f"ModernBERT-base, embedding {count} passages"
    return _against_peer(work, lambda: model.embed(texts), lambda: peer.encode(texts), rounds)


def reranking(rounds: int = 11) -> Comparison:
    model, peer, texts = el.models.load(_RERANKER), CrossEncoder(_RERANKER, device="cpu"), passages(100)
    pairs, work = [(_QUERY, text) for text in texts], "ms-marco-MiniLM-L6-v2, reranking 100 passages"
    return _against_peer(work, lambda: model.rerank(_QUERY, texts), lambda: peer.predict(pairs), rounds)
