"""A checkpoint's tokenizer and its named tokens, as Transformers makes them from the files that describe them."""

from __future__ import annotations

import json
import re
from dataclasses import replace

from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.documents import as_document
from einloom._text.declared_tokens import DeclaredToken, DeclaredTokens, read_declared_tokens
from einloom._text.tokenizer import Tokenizer, failing_as
from einloom._text.tokenizer_classes import AS_IN_THE_FILE, Backend, TokenizerClass, choose_class, is_bpe, name_of_class

# What clean_up_tokenization_spaces closes up, in its order.
LOOSE_SPELLINGS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_CLEANS_UP_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    if (definition := _definition(checkpoint)) is None:
        return None
    has_json = file_names.TOKENIZER in checkpoint.documents
    path = checkpoint.path_of(file_names.TOKENIZER if has_json else file_names.WORD_PIECES)
    settings = checkpoint.settings(file_names.TOKENIZER_CONFIG)
    if settings.flag(file_names.KEEPS_GGUF_IDS, False):
        return Tokenizer(definition.decode(), path)
    kind = _class_of(checkpoint, settings)
    tokens = _declared_tokens(checkpoint, kind)
    cleans_up = settings.flag("clean_up_tokenization_spaces", False) and (
        settings.flag(_CLEANS_UP_BPE, False) or not is_bpe(definition)
    )

    def adjusted(stored: Backend) -> Backend:
        with failing_as(CheckpointError, f"{path} cannot be set up as {file_names.TOKENIZER_CONFIG} says"):
            return _set_up(stored, kind, tokens, settings)

    return Tokenizer(definition.decode(), path, adjusted, _closed_up if cleans_up else None)


def read_special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """The text of each named token by its role, such as "bos_token" or "eot_token". A chat template sees these."""
    kind = _class_of(checkpoint, checkpoint.settings(file_names.TOKENIZER_CONFIG))
    return {role: token.content for role, token in _declared_tokens(checkpoint, kind).named.items()}


def declared_special_tokens(checkpoint: Checkpoint) -> set[str]:
    """The named and the extra ones, which are all that Transformers lists as special."""
    tokens = _declared_tokens(checkpoint, _class_of(checkpoint, checkpoint.settings(file_names.TOKENIZER_CONFIG)))
    return {token.content for token in (*tokens.named.values(), *tokens.extra)}


def gives_token_types(checkpoint: Checkpoint) -> bool:
    """Whether Transformers' tokenizer tells the model which text of a pair each token is from."""
    settings = checkpoint.settings(file_names.TOKENIZER_CONFIG)
    if "model_input_names" in settings:
        return "token_type_ids" in settings.texts("model_input_names")
    return _class_of(checkpoint, settings).gives_types


def with_class_named(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Its documents, for a folder without the model's config, from which Transformers would have known the class."""
    settings = checkpoint.settings(file_names.TOKENIZER_CONFIG)
    name = name_of_class(_class_of(checkpoint, settings))
    documents = {file: content for file, content in checkpoint.documents.items() if file != file_names.CONFIG}
    if name not in (None, settings.text("tokenizer_class", "").removesuffix("Fast")):
        documents[file_names.TOKENIZER_CONFIG] = as_document({**settings.values, "tokenizer_class": name})
    return documents


def read_preset(checkpoint: Checkpoint, name: str) -> Settings:
    """The "padding" or "truncation" of tokenizer.json, without parsing the vocabulary.

    No other key of such a name has an object or null for its value, and a quote inside a string is escaped.
    """
    definition, path = checkpoint.documents.get(file_names.TOKENIZER, b""), checkpoint.path_of(file_names.TOKENIZER)
    found = re.search(rb'"%b"\s*:\s*(null|\{)' % name.encode(), definition)
    if found is None or found[1] == b"null":
        return Settings({}, path)
    with failing_as(CheckpointError, f"{path} is not a valid tokenizer"):
        preset, _ = json.JSONDecoder().raw_decode(definition[found.start(1) :].decode())
    return Settings(preset, path, f"{name}.")


def _definition(checkpoint: Checkpoint) -> bytes | None:
    """tokenizer.json, or one that has only the words of vocab.txt, if its class builds all the other steps."""
    documents = checkpoint.documents
    if file_names.TOKENIZER in documents or file_names.WORD_PIECES not in documents:
        return documents.get(file_names.TOKENIZER)
    words = documents[file_names.WORD_PIECES].decode().removesuffix("\n").split("\n")
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    sizes = {"max_input_chars_per_word": 100, "vocab": {word: number for number, word in enumerate(words)}}
    definition = json.dumps({"version": "1.0", "model": model | sizes}).encode()
    kind = choose_class(
        checkpoint.settings(file_names.CONFIG), checkpoint.settings(file_names.TOKENIZER_CONFIG), definition
    )
    return definition if kind.rebuild else None


def _class_of(checkpoint: Checkpoint, settings: Settings) -> TokenizerClass:
    if (definition := _definition(checkpoint)) is None or settings.flag(file_names.KEEPS_GGUF_IDS, False):
        return AS_IN_THE_FILE
    return choose_class(checkpoint.settings(file_names.CONFIG), settings, definition)


def _declared_tokens(checkpoint: Checkpoint, kind: TokenizerClass) -> DeclaredTokens:
    preset = {"pad_token": read_preset(checkpoint, "padding").text("pad_token", "")}
    return read_declared_tokens(checkpoint, {**preset, **kind.named_tokens})


def _set_up(stored: Backend, kind: TokenizerClass, tokens: DeclaredTokens, settings: Settings) -> Backend:
    """add_bos_token and add_eos_token have no part in this: Transformers ignores them beside a tokenizer.json."""
    listed = tokens.listed if tokens.lists_all else tokens.listed | _added_tokens(stored)
    unknown = tokens.named.get("unk_token")
    backend = stored if kind.rebuild is None else kind.rebuild(stored, settings, unknown.content if unknown else None)
    _add_tokens(backend, [listed[number] for number in sorted(listed)], tokens)
    if kind.resets_special_tokens:
        special = [*tokens.named.values(), *tokens.extra]
        backend.add_tokens([DeclaredToken(token.content).for_the_library() for token in special])
    if kind.framing is not None:
        _frame(backend, *kind.framing, kind.pair_framing, tokens.named)
    backend.encode_special_tokens = settings.flag("split_special_tokens", False)
    return backend


def _added_tokens(backend: Backend) -> dict[int, DeclaredToken]:
    return {number: DeclaredToken.of(token) for number, token in backend.get_added_tokens_decoder().items()}


def _add_tokens(backend: Backend, listed: list[DeclaredToken], tokens: DeclaredTokens) -> None:
    """A listed token replaces the flags of one that is there already. A named or extra one does not."""
    known = {token.content for token in (*_added_tokens(backend).values(), *listed)}
    unlisted: dict[DeclaredToken, DeclaredToken] = {}
    for token in (*tokens.named.values(), *tokens.extra):
        if token.content not in known:
            unlisted.setdefault(token.spelt_out(), token)
    new = [*listed, *unlisted.values()]
    named = {token.content for token in tokens.named.values()}
    flagged = [replace(token, special=True) if token.content in named else token for token in new]
    backend.add_tokens([token.for_the_library() for token in flagged])


def _frame(
    backend: Backend, before: tuple[str, ...], after: tuple[str, ...], pair: str, named: dict[str, DeclaredToken]
) -> None:
    from tokenizers import processors

    texts = {role: named[role].content for role in (*before, *after) if role in named and named[role].content}
    if len(texts) < len(before) + len(after):
        return
    # The template names roles, since it would take a colon in a token for its own syntax.
    framing = [{"id": role, "ids": [backend.token_to_id(text)], "tokens": [text]} for role, text in texts.items()]
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after], pair=pair, special_tokens=framing
    )


def _closed_up(text: str) -> str:
    for loose in LOOSE_SPELLINGS:
        text = text.replace(loose, loose.strip())
    return text
