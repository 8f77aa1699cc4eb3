"""Builds the library's tokenizer from tokenizer.json, or in half the time from that file's parts in the disk cache.

The library buffers a BPE model's JSON several times over before it builds the model, which it can also build directly.
"""

from __future__ import annotations

import hashlib
import json
import marshal
from typing import Any, NamedTuple

from einloom._backends import disk_cache
from einloom._backends.own_source import OwnSource
from einloom._collector import collector_paused

_SOURCE = OwnSource(["_text/tokenizer_cache.py"])
_FEWEST_BYTES = 256 << 10
_BPE_OPTIONS = {
    *("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"),
    *("fuse_unk", "byte_fallback", "ignore_merges"),
}


class _BpeParts(NamedTuple):
    steps: str  # tokenizer.json with no tokens
    vocabulary: dict[str, int]
    merges: list[tuple[str, str]]
    options: dict[str, Any]
    added_tokens: list[dict[str, Any]]


@collector_paused()
def build_backend(definition: str) -> Any:
    import tokenizers

    if len(definition) < _FEWEST_BYTES or _SOURCE.digest is None:
        return tokenizers.Tokenizer.from_str(definition)
    versions = _SOURCE.digest, tokenizers.__version__, marshal.version
    key = f"parts {versions} {hashlib.sha256(definition.encode()).hexdigest()}"
    stored = disk_cache.read(key, "vocabularies")
    if stored:
        return _assembled(_BpeParts(*marshal.loads(stored)))
    backend = tokenizers.Tokenizer.from_str(definition)
    if stored is None and not _SOURCE.has_changed():
        parts = _parts_of(backend)
        disk_cache.write(key, b"" if parts is None else marshal.dumps(tuple(parts)), "vocabularies")
    return backend


def _parts_of(backend: Any) -> _BpeParts | None:
    """From the library's own writing of it, which has one form. None unless it is BPE as we know it."""
    document = json.loads(backend.to_str())
    model = document["model"]
    if model.pop("type") != "BPE" or model.keys() != {"vocab", "merges", *_BPE_OPTIONS}:
        return None
    vocabulary = model.pop("vocab")
    tokens = {token: token for token in vocabulary}  # marshal stores an object once, however often it is used
    merges = [(tokens[first], tokens[second]) for first, second in model.pop("merges")]
    steps = document | {"added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}}
    options = {name: value for name, value in model.items() if value is not None}
    parts = _BpeParts(json.dumps(steps), vocabulary, merges, options, document["added_tokens"])
    # The library numbers added tokens as they come, and writes them by number.
    return parts if _added_tokens(_assembled(parts)) == _added_tokens(backend) else None


def _added_tokens(backend: Any) -> dict[int, str]:
    return {number: repr(token) for number, token in backend.get_added_tokens_decoder().items()}


def _assembled(parts: _BpeParts) -> Any:
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(parts.steps)
    backend.model = tokenizers.models.BPE(parts.vocabulary, parts.merges, **parts.options)
    flags = [{name: value for name, value in token.items() if name != "id"} for token in parts.added_tokens]
    backend.add_tokens([tokenizers.AddedToken(**token) for token in flags])
    return backend
