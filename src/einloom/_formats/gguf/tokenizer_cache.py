"""A file's tokenizer documents, from the disk cache. Writing them takes from a tenth of a second to several."""

from __future__ import annotations

import json
import marshal

from einloom._backends import disk_cache
from einloom._backends.own_source import OwnSource
from einloom._collector import collector_paused
from einloom._formats.config import Settings
from einloom._formats.gguf.file import GgufFile, read_whole_metadata

_SOURCE = OwnSource(["_formats"])


def encoded_tokenizer_documents(file: GgufFile) -> dict[str, bytes]:
    if not file.has_skipped_texts or _SOURCE.digest is None:
        return _written(file)
    key = f"documents {_SOURCE.digest} {marshal.version} {file.digest_of_metadata()}"
    if (stored := disk_cache.read(key, "vocabularies")) is not None:
        return dict(marshal.loads(stored))
    documents = _written(file)
    if not _SOURCE.has_changed():
        disk_cache.write(key, marshal.dumps(documents), "vocabularies")
    return documents


@collector_paused()
def _written(file: GgufFile) -> dict[str, bytes]:
    from einloom._formats.gguf.tokenizer import tokenizer_documents

    metadata = read_whole_metadata(file) if file.has_skipped_texts else file.metadata
    documents = tokenizer_documents(Settings(metadata, file.path))
    return {name: json.dumps(document).encode() for name, document in documents.items()}
