"""A small GGUF file in llama.cpp. Importing this skips the test module if that is not built."""

import pytest

llama_cpp = pytest.importorskip("llama_cpp", reason="`make test-all` builds it")


def peer_of(path, **options):
    return llama_cpp.Llama(str(path), n_ctx=80, logits_all=True, verbose=False, **options)


def peer_logits(path, ids, **options):
    peer = peer_of(path, **options)
    peer.eval(ids)
    return peer.scores[: len(ids)].copy()
