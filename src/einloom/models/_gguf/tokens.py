"""A model's tokenizer, special tokens and chat templates as a GGUF file's metadata."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from einloom._errors import CheckpointError, warn
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.gguf.sample_texts import mixtures, plain_texts, rare_texts
from einloom._formats.gguf.tokenizer import tokenizer_documents
from einloom._formats.gguf.vocabulary_writing import COMPOSES, VocabularyDescriber
from einloom._formats.gguf.writer import Metadata
from einloom._integers import ceil_div
from einloom._text.chat_template import read_chat_template
from einloom._text.stop_tokens import read_stop_tokens
from einloom._text.tokenizer import Tokenizer
from einloom._text.tokenizer_files import read_special_tokens

_TOKENS, _TEMPLATE = "tokenizer.ggml.tokens", "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "unk_token": "unknown", "pad_token": "padding"}
_ENDING_ROLES = ("eos", "eot", "eom")
# An adapter with one of these has a say in which tokens start and end a text.
_ROLE_DOCUMENTS = {file_names.TOKENIZER_CONFIG, file_names.SPECIAL_TOKENS, file_names.GENERATION_CONFIG}
_SAMPLED_PIECES = 2000


def tokenizer_metadata(
    checkpoint: Checkpoint, tokenizer: Tokenizer | None, size: int, kept: Metadata, architecture: str
) -> Metadata:
    """`kept` is the metadata of the GGUF file that the model came from, if any. Only an adapter overrides that."""
    own = {key: value for key, value in kept.items() if key.startswith("tokenizer.")}
    if tokenizer is None:
        warn(f"{checkpoint.source} has no {file_names.TOKENIZER}, so the GGUF file will work on token ids only")
        return {"tokenizer.ggml.model": "none"}
    if not _has_same_vocabulary(checkpoint, size, own):
        return _described(checkpoint, tokenizer, size, architecture) | _templates(checkpoint)
    adapted = set(checkpoint.adapter.documents) if checkpoint.adapter else set()
    if adapted & _ROLE_DOCUMENTS:
        own |= _special_ids(checkpoint, tokenizer, size)
    if adapted & {file_names.TOKENIZER_CONFIG, file_names.CHAT_TEMPLATE, file_names.TOOL_TEMPLATE}:
        own = {key: value for key, value in own.items() if not key.startswith(_TEMPLATE)} | _templates(checkpoint)
    return own


def _has_same_vocabulary(checkpoint: Checkpoint, size: int, own: Metadata) -> bool:
    if _TOKENS not in own or len(own[_TOKENS].content) != size:
        return False
    is_replaced = checkpoint.adapter is not None and file_names.TOKENIZER in checkpoint.adapter.documents
    return not is_replaced and checkpoint.settings(file_names.TOKENIZER_CONFIG).flag(file_names.KEEPS_GGUF_IDS, False)


def _described(checkpoint: Checkpoint, tokenizer: Tokenizer, size: int, architecture: str) -> Metadata:
    """What was written is read back, and must then give the tokenizer's own ids."""
    origin = checkpoint.path_of(file_names.TOKENIZER)
    vocabulary = VocabularyDescriber(tokenizer._backend, size, origin)
    metadata = vocabulary.metadata(architecture) | _special_ids(checkpoint, tokenizer, size)
    if vocabulary.swallows_as_phi3():
        metadata["general.name"] = "Phi-3"
    metadata["tokenizer.ggml.clean_spaces"] = tokenizer._tidied is not None
    for role, frame in zip(("bos", "eos"), tokenizer._frame):
        key = f"tokenizer.ggml.{role}_token_id"
        if frame and (frame != [metadata.setdefault(key, frame[0])] or frame[0] >= size):
            vocabulary.refuse(f"it adds the ids {frame} to each text, where llama.cpp can add only the {role} token")
        metadata[f"tokenizer.ggml.add_{role}_token"] = bool(frame)
    if metadata["tokenizer.ggml.model"] == "gemma4":  # llama.cpp always does
        metadata["tokenizer.ggml.add_bos_token"] = True

    documents = tokenizer_documents(Settings(metadata, origin))
    reread = Tokenizer(json.dumps(documents[file_names.TOKENIZER]), origin)
    if (text := _first_difference(tokenizer, reread, _ordinary_texts(tokenizer))) is not None:
        vocabulary.refuse(f"llama.cpp would give other ids for {text!r} than this, with {vocabulary.describe_steps()}")
    texts = _hard_texts(tokenizer, size)
    if COMPOSES in metadata:  # llama.cpp does not, but nearly all text is composed already
        texts = (unicodedata.normalize("NFC", text) for text in texts)
    if (text := _first_difference(tokenizer, reread, texts)) is not None:
        warn(f"llama.cpp splits some text, such as {text!r}, into other tokens than {origin} does")
    _compare_endings(metadata, documents[file_names.GENERATION_CONFIG])
    return metadata


def _first_difference(tokenizer: Tokenizer, reread: Tokenizer, texts: Iterable[str]) -> str | None:
    own, written = (partial(each.encode, add_special_tokens=False) for each in (tokenizer, reread))
    return next((text for text in texts if own(text) != written(text)), None)


def _ordinary_texts(tokenizer: Tokenizer) -> Iterator[str]:
    """Tokenizers of one vocabulary disagree even among themselves on the space at the start, and by added tokens."""
    for text in plain_texts():
        ids = tokenizer.encode(text, add_special_tokens=False)
        if not text.startswith(" ") and tokenizer._added_tokens.keys().isdisjoint(ids):
            yield text


def _hard_texts(tokenizer: Tokenizer, size: int) -> Iterator[str]:
    for number, token in tokenizer._added_tokens.items():
        if number < size:
            yield from (f"a{token.content}b", f"a {token.content} b")
    yield from plain_texts()
    yield from rare_texts()
    # The vocabulary's own pieces show whether merges go in the same order, whatever its language.
    yield from mixtures([tokenizer.decode([number]) for number in range(0, size, ceil_div(size, _SAMPLED_PIECES))], 300)


def _compare_endings(metadata: Metadata, generation_config: dict[str, Any]) -> None:
    listed = metadata.get("tokenizer.ggml.eos_token_ids", ())
    if missed := [metadata[_TOKENS][number] for number in listed if number not in generation_config["eos_token_id"]]:
        warn(f"a GGUF file names at most three tokens that end an answer, so llama.cpp will not stop at {missed}")


def _special_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, size: int) -> Metadata:
    named, config = read_special_tokens(checkpoint), checkpoint.settings(file_names.CONFIG)
    ids = {role: tokenizer._id_of(named[key]) for key, role in _ROLES.items() if key in named}
    if ids.get("bos") is None:  # llama.cpp would take token 11
        ids["bos"] = next(iter(tokenizer._frame[0] or config.token_ids("bos_token_id")), None)

    stops = read_stop_tokens(checkpoint, tokenizer, named, size)
    is_chat = read_chat_template(checkpoint) is not None
    ending_ids = stops.of_chat if is_chat else stops.of_text
    # Templates spell EOS, so that role stays with the tokenizer's.
    endings = [] if stops.tokenizer_eos is None else [stops.tokenizer_eos]
    endings += sorted(number for number in ending_ids if number not in endings and 0 <= number < size)
    ids |= dict(zip(_ENDING_ROLES, endings))

    metadata: Metadata = {
        f"tokenizer.ggml.{role}_token_id": number
        for role, number in ids.items()
        if number is not None and 0 <= number < size
    }
    if len(endings) > 1:
        metadata["tokenizer.ggml.eos_token_ids"] = endings  # where Ollama looks for them
    return metadata


def _templates(checkpoint: Checkpoint) -> Metadata:
    if (template := read_chat_template(checkpoint)) is None:
        return {}
    try:
        (template.source + template.tool_source).encode()
    except UnicodeEncodeError as error:
        raise CheckpointError(f"the chat template in {template.origin} is not valid Unicode; repair it") from error
    if not template.tool_source:
        return {_TEMPLATE: template.source}
    return {_TEMPLATE: template.source, f"{_TEMPLATE}.tool_use": template.tool_source, f"{_TEMPLATE}s": ["tool_use"]}
