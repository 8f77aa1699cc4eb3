"""A GGUF file's vocabulary and chat template, as the documents of a Hugging Face checkpoint.

The aim is llama.cpp's token ids, which is why nothing normalises Unicode.
"""

from __future__ import annotations

from typing import Any

from einloom._formats import file_names
from einloom._formats.config import Settings
from einloom._formats.gguf.pretokenizers import PRE_TOKENIZERS

Json = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
# A file names one EOS, although chat models end a turn with any of these.
_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "</s>")
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_LONGEST_MERGED = 256  # characters; finding a piece's merges takes the square of its length
_SPACE = "▁"


def tokenizer_documents(metadata: Settings) -> dict[str, Json]:
    kind = metadata.text("tokenizer.ggml.model", "none")
    metadata.allow_only("tokenizer.ggml.model", "gpt2", "llama", "none", "no_vocab")
    if kind not in ("gpt2", "llama"):
        return {}
    tokens = metadata.texts("tokenizer.ggml.tokens")
    types = metadata.integers("tokenizer.ggml.token_type") or [_NORMAL] * len(tokens)
    if not tokens or len(types) != len(tokens):
        metadata.invalid("tokenizer.ggml.tokens", "a list with an entry for each token_type")
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    ids = {
        role: _token_id(metadata, role, defaults.get(role), len(tokens)) for role in (*_ROLES.values(), "eot", "eom")
    }
    named = {role: tokens[number] for role, number in ids.items() if number is not None}
    vocabulary = {token: number for number, token in enumerate(tokens)}
    endings = {vocabulary[text] for text in _ENDINGS if text in vocabulary}
    types = [_CONTROL if number in endings else type_ for number, type_ in enumerate(types)]
    endings |= {number for role in ("eos", "eot", "eom") if (number := ids[role]) is not None}

    stages = _pieces(metadata, vocabulary, named) if kind == "llama" else _byte_level(metadata, vocabulary)
    starts = kind == "llama" or PRE_TOKENIZERS[metadata.text("tokenizer.ggml.pre", "default")].adds_bos
    before, after = [
        [named[role]] if role in named and metadata.flag(f"tokenizer.ggml.add_{role}_token", default) else []
        for role, default in (("bos", starts), ("eos", False))
    ]
    added = [
        {"id": number, "content": token, "special": type_ != _USER_DEFINED}
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for number, (token, type_) in enumerate(zip(tokens, types))
        if type_ in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
    ]
    settings = {key: named[role] for key, role in _ROLES.items() if role in named}
    if template := metadata.text("tokenizer.chat_template", ""):
        settings["chat_template"] = template
    return {
        file_names.TOKENIZER: {
            "version": "1.0",
            "added_tokens": added,
            "post_processor": _framing(before, after, vocabulary),
        }
        | stages,
        file_names.TOKENIZER_CONFIG: {
            "tokenizer_class": "PreTrainedTokenizerFast",
            file_names.KEEPS_GGUF_IDS: True,
            **settings,
        },
        file_names.GENERATION_CONFIG: {"bos_token_id": ids["bos"], "eos_token_id": sorted(endings)},
    }


def _token_id(metadata: Settings, role: str, default: int | None, count: int) -> int | None:
    """An id outside the vocabulary stands for none."""
    number = next(iter(metadata.token_ids(f"tokenizer.ggml.{role}_token_id")), default)
    return number if number is not None and 0 <= number < count else None


def _byte_level(metadata: Settings, vocabulary: dict[str, int]) -> Json:
    metadata.allow_only("tokenizer.ggml.pre", *(name for name, pre in PRE_TOKENIZERS.items() if pre.is_byte_level))
    pre = PRE_TOKENIZERS[metadata.text("tokenizer.ggml.pre", "default")]
    merges = [merge.split(" ") for merge in metadata.texts("tokenizer.ggml.merges")]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*pre.splits(), as_bytes]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": pre.ignores_merges},
        "decoder": as_bytes,
    }


def _pieces(metadata: Settings, vocabulary: dict[str, int], named: dict[str, str]) -> Json:
    """SentencePiece joins the neighbours that make the piece with the best score, which is BPE with those ranks."""
    scores = metadata.reals("tokenizer.ggml.scores", 0)
    scores += [0.0] * (max(vocabulary.values()) + 1 - len(scores))
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: (-scores[vocabulary[piece]], -len(piece)))
        for cut in range(len(piece) - 1 if len(piece) <= _LONGEST_MERGED else 0, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    encoding: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoding: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoding += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if metadata.flag("tokenizer.ggml.add_space_prefix", True):
        encoding.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoding.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": encoding},
        "model": model | {"unk_token": named.get("unknown")},
        "decoder": {"type": "Sequence", "decoders": decoding},
    }


def _framing(before: list[str], after: list[str], vocabulary: dict[str, int]) -> Json:
    def framed(text: str) -> list[Json]:
        start, end = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in side] for side in (before, after))
        return [*start, {"Sequence": {"id": text, "type_id": 0}}, *end]

    special = {token: {"id": token, "ids": [vocabulary[token]], "tokens": [token]} for token in (*before, *after)}
    return {
        "type": "TemplateProcessing",
        "single": framed("A"),
        "pair": framed("A") + framed("B"),
        "special_tokens": special,
    }
