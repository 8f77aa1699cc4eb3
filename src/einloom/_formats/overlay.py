"""The documents that are in force when an adapter brings some of its own.

What the adapter says wins, in whichever file it says it, and the base model fills in what it leaves out. The result
reads the same in Transformers, so it can be saved as it is.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from einloom._formats import file_names
from einloom._formats.documents import Documents, as_document
from einloom._formats.file_names import (
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE_FOLDER,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from einloom._formats.files import parse_object
from einloom._records import record

_TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS)
_TEMPLATE_NAME = re.compile(r"[\w-]+", re.ASCII)  # it becomes the name of a file


@record
class DocumentSet:
    folder: Path
    documents: Documents

    def __contains__(self, name: str) -> bool:
        return name in self.documents

    def values(self, name: str) -> dict[str, Any]:
        return parse_object(self.documents.get(name, b"{}"), self.folder / name)

    def templates(self) -> dict[str, bytes]:
        """The chat templates, each under the file that would hold it. Any such file overrides the config's."""
        if files := {name: content for name, content in self.documents.items() if _is_template(name)}:
            return files
        listed = self.values(TOKENIZER_CONFIG).get("chat_template")
        for entry in listed if isinstance(listed, list) else [{"name": "default", "template": listed}]:
            match entry:
                case {"name": str(name), "template": str(source)} if source and _TEMPLATE_NAME.fullmatch(name):
                    file = CHAT_TEMPLATE if name == "default" else f"{TEMPLATE_FOLDER}/{name}.jinja"
                    files[file] = source.encode(errors="replace")
        return files


def overlay(base: DocumentSet, adapter: DocumentSet) -> dict[str, bytes]:
    documents = dict(base.documents)
    if file_names.MODULES in adapter:  # a pipeline of its own
        documents = _without(documents, *file_names.SENTENCE_DOCUMENTS)
    documents |= adapter.documents
    if GENERATION_CONFIG in adapter:
        documents |= _generation_config(base, adapter)
    if not any(name in _TOKENIZER_SETTINGS or _is_template(name) for name in adapter.documents):
        return documents

    documents = _without(documents, *_TOKENIZER_SETTINGS, *filter(_is_template, documents))
    is_whole_tokenizer = TOKENIZER in adapter and TOKENIZER_CONFIG in adapter
    settings = _own_settings(base, adapter) if is_whole_tokenizer else _merged_settings(base, adapter)
    documents |= {name: _unchanged(name, values, adapter, base) for name, values in settings.items() if values}
    templates = _templates(base, adapter)
    in_config = DocumentSet(adapter.folder, documents).templates()
    needs_files = templates != in_config or any(map(_is_template, adapter.documents))
    return documents | templates if needs_files else documents


def with_only_template(documents: DocumentSet, template: bytes) -> dict[str, bytes]:
    """No other is left, in a file or in the tokenizer's config, for a library that looks there first."""
    kept = _without(documents.documents, *filter(_is_template, documents.documents))
    if "chat_template" in (config := documents.values(TOKENIZER_CONFIG)):
        kept[TOKENIZER_CONFIG] = as_document(_without(config, "chat_template"))
    return kept | {CHAT_TEMPLATE: template}


def _templates(base: DocumentSet, adapter: DocumentSet) -> dict[str, bytes]:
    """A new default also retires the base model's other templates, such as that for tools."""
    own = adapter.templates()
    return own if CHAT_TEMPLATE in own else base.templates() | own


def _generation_config(base: DocumentSet, adapter: DocumentSet) -> dict[str, bytes]:
    """An adapter that names no EOS still ends its answers as the base model does."""
    own, eos = adapter.values(GENERATION_CONFIG), base.values(GENERATION_CONFIG).get("eos_token_id")
    if own.get("eos_token_id") is not None or eos is None:
        return {}
    return {GENERATION_CONFIG: as_document(own | {"eos_token_id": eos})}


def _own_settings(base: DocumentSet, adapter: DocumentSet) -> dict[str, dict[str, Any]]:
    settings = {name: adapter.values(name) for name in _TOKENIZER_SETTINGS}
    if CHAT_TEMPLATE not in adapter.templates() and base.templates():
        # The base model's template may spell tokens that the adapter does not name.
        named = _named_tokens(base.values(SPECIAL_TOKENS)) | _named_tokens(base.values(TOKENIZER_CONFIG))
        settings[TOKENIZER_CONFIG] = _without(named, *settings[SPECIAL_TOKENS]) | settings[TOKENIZER_CONFIG]
    return settings


def _merged_settings(base: DocumentSet, adapter: DocumentSet) -> dict[str, dict[str, Any]]:
    """The three files overlap, so what the adapter says in one must also displace the base's word in the others."""
    own_config, own_special, own_added = map(adapter.values, _TOKENIZER_SETTINGS)
    config = base.values(TOKENIZER_CONFIG) | _named_tokens(own_special)
    if adapter.templates():
        config = _without(config, "chat_template")
    if own_added or own_config.get("added_tokens_decoder"):
        config = _without(config, file_names.KEEPS_GGUF_IDS)  # with this, a tokenizer takes no more tokens
    if isinstance(listed := config.get("added_tokens_decoder"), dict):
        named = _named_tokens(own_config | own_special).values()
        added = {str(number): {"content": text, "special": text in named} for text, number in own_added.items()}
        config["added_tokens_decoder"] = added | listed
    return {
        TOKENIZER_CONFIG: config | own_config,
        SPECIAL_TOKENS: _without(base.values(SPECIAL_TOKENS), *own_config) | own_special,
        ADDED_TOKENS: base.values(ADDED_TOKENS) | own_added,
    }


def _named_tokens(values: Mapping[str, Any]) -> dict[str, str]:
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in values.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def _unchanged(name: str, values: Mapping[str, Any], *sources: DocumentSet) -> bytes:
    """The very bytes of a source's file, if it says just this."""
    same = (source.documents[name] for source in sources if source.values(name) == values)
    return next(same, None) or as_document(values)


def _is_template(name: str) -> bool:
    return name.endswith(".jinja")


def _without(values: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
