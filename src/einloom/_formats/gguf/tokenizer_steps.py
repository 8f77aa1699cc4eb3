"""The steps of a tokenizer.json, from the normaliser to the decoder, for each kind of GGUF vocabulary."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any

from einloom._formats.config import Settings
from einloom._formats.gguf.pretokenizers import PRE_TOKENIZERS, PreTokenizer
from einloom._formats.gguf.vocabulary import CONTROL, UNKNOWN, UNUSED, USER_DEFINED, Vocabulary

Json = dict[str, Any]

_SPACE = "▁"
_LONGEST_MERGED = 256  # characters; finding a piece's merges takes the square of its length
_LONGEST_WORD = 512  # characters; WordPiece takes the cube of a word's length, so a longer one is unknown
_AS_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
# Byte-level BPE spells a byte that is visible in Latin-1 as itself, and the others as the characters from U+0100 on.
_VISIBLE_BYTES = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_HIDDEN_BYTES = [byte for byte in range(256) if byte not in _VISIBLE_BYTES]
BYTE_SPELLINGS = {byte: chr(byte) for byte in _VISIBLE_BYTES} | {
    byte: chr(256 + index) for index, byte in enumerate(_HIDDEN_BYTES)
}
# What BERT takes as a word of its own: punctuation, ASCII's symbols and Chinese characters.
_SINGLE = (
    r"\p{P}$+<=>^`|~\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    r"\x{20000}-\x{2a6df}\x{2a700}-\x{2b81f}\x{2b920}-\x{2ceaf}\x{2f800}-\x{2fa1f}"
)


def read_pre_tokenizer(metadata: Settings) -> PreTokenizer:
    if metadata.text("tokenizer.ggml.model") == "gemma4":
        return PRE_TOKENIZERS["gemma4"]
    name = metadata.text("tokenizer.ggml.pre", "") or "default"
    if name not in PRE_TOKENIZERS:
        metadata.unsupported("tokenizer.ggml.pre", "einloom cannot split text that way, so use the model's safetensors")
    return PRE_TOKENIZERS[name]


def bpe_steps(metadata: Settings, vocabulary: Vocabulary) -> Json:
    pre = read_pre_tokenizer(metadata)
    # Of a merge that is listed twice, llama.cpp takes the first rank and the library the last.
    merges = [_pair(merge) for merge in dict.fromkeys(metadata.texts("tokenizer.ggml.merges"))]
    model = {"type": "BPE", "vocab": vocabulary.ids, "merges": merges, "ignore_merges": pre.ignores_merges}
    scheme = "tokenizer.ggml.metaspace.prepend_scheme"
    if pre.is_byte_level:
        metadata.allow_only(scheme, "never")
        decoding = [*_blanking_unused(vocabulary), *_respelling_added(vocabulary)]
        return {
            "pre_tokenizer": _pre_tokenizer(*pre.splits(), _AS_BYTES),
            "model": model,
            "decoder": {"type": "Sequence", "decoders": [*decoding, _AS_BYTES]} if decoding else _AS_BYTES,
        }
    metadata.allow_only(scheme, "never", "first")
    adds_space = metadata.text(scheme, "never") == "first"
    prefixing = [_prefixing("first")] if adds_space else []
    return {
        "normalizer": _replacing(" ", _SPACE),
        "pre_tokenizer": _pre_tokenizer(*prefixing, *pre.splits()),
        "model": model | {"byte_fallback": True},
        "decoder": _piece_decoder(vocabulary, adds_space),
    }


def sentence_piece_steps(metadata: Settings, vocabulary: Vocabulary) -> Json:
    """SentencePiece joins the neighbours that make the piece with the best score, which is BPE with those ranks."""
    ids, scores = vocabulary.ids, _scores(metadata, vocabulary)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ids, key=lambda piece: (-scores[ids[piece]], -len(piece)))
        for cut in range(len(piece) - 1 if len(piece) <= _LONGEST_MERGED else 0, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
    unknown = vocabulary.token_for("unknown")
    return {
        "normalizer": _normalizer(*_marking_spaces(adds_space)),
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True, "unk_token": unknown},
        "decoder": _piece_decoder(vocabulary, adds_space),
    }


def unigram_steps(metadata: Settings, vocabulary: Vocabulary) -> Json:
    normalizing: list[Json] = []
    if metadata.flag("tokenizer.ggml.normalizer.nfc", False):
        normalizing.append({"type": "NFC"})
    if table := _normalizing_table(metadata):
        normalizing.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", False)
    if metadata.flag("tokenizer.ggml.remove_extra_whitespaces", False):
        normalizing += [_substituting(" +", " "), _substituting(r"\A | \z", "")]
        adds_space = True
    pieces = list(zip(vocabulary.tokens, _scores(metadata, vocabulary)))
    return {
        "normalizer": _normalizer(*normalizing, *_marking_spaces(adds_space)),
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": vocabulary.roles.get("unknown")},
        "decoder": _piece_decoder(vocabulary, adds_space),
    }


def word_piece_steps(metadata: Settings, vocabulary: Vocabulary) -> Json:
    """The file marks the pieces that start a word, with ▁, where BERT marks the others with ##."""
    lowers = metadata.flag("tokenizer.ggml.normalizer.lowercase", True)
    normalizing = [_substituting(r"[\p{Cc}\p{Cf}\p{Co}\ufffd&&\S]", "")]
    if metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowers):
        # llama.cpp keeps only the first part of a decomposed character, even of a Korean syllable.
        later_parts = r"\p{M}|(?<=[\u1100-\u1112])[\u1161-\u1175][\u11a8-\u11c2]?"
        normalizing += [{"type": "NFD"}, _substituting(later_parts, "")]
    if lowers:
        normalizing.append({"type": "Lowercase"})
    # A word's own ▁ must not pass for the mark of its start.
    normalizing.append(_substituting(rf"(?<![^\s{_SINGLE}]){_SPACE}", "\N{REPLACEMENT CHARACTER}"))
    singles = PreTokenizer((f"[{_SINGLE}]",)).splits()
    return {
        "normalizer": _normalizer(*normalizing),
        "pre_tokenizer": _pre_tokenizer({"type": "WhitespaceSplit"}, *singles, _prefixing("always")),
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary.ids,
            "unk_token": vocabulary.token_for("unknown") or "[UNK]",
            "continuing_subword_prefix": "",
            "max_input_chars_per_word": _LONGEST_WORD,
        },
        "decoder": _piece_decoder(vocabulary, adds_space=True),
    }


def _pair(merge: str) -> tuple[str, str]:
    """The first part may itself be a space."""
    rest_of_first, _, second = merge[1:].partition(" ")
    return merge[:1] + rest_of_first, second


def _normalizing_table(metadata: Settings) -> bytes:
    key = "tokenizer.ggml.precompiled_charsmap"
    table = bytes(byte % 256 for byte in metadata.integers(key))  # some files store them as signed
    if int.from_bytes(table[:4], "little") > len(table):  # the library would allocate that much unchecked
        metadata.invalid(key, "as long as its first four bytes say")
    return table


def _scores(metadata: Settings, vocabulary: Vocabulary) -> list[float]:
    scores = metadata.reals("tokenizer.ggml.scores", 0)
    return scores + [0.0] * (len(vocabulary.tokens) - len(scores))


def _marking_spaces(adds_space: bool) -> list[Json]:
    prepending: list[Json] = [{"type": "Prepend", "prepend": _SPACE}] if adds_space else []
    return [*prepending, _replacing(" ", _SPACE)]


def _piece_decoder(vocabulary: Vocabulary, adds_space: bool) -> Json:
    steps = [*_blanking_unused(vocabulary), _replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _blanking_unused(vocabulary: Vocabulary) -> list[Json]:
    """The tokens that pad a vocabulary to the embedding's size have names, such as [PAD151700], but no text."""
    unused = vocabulary.of_type(UNUSED).values()
    return [_substituting(_exactly(unused), "")] if unused else []


def _respelling_added(vocabulary: Vocabulary) -> list[Json]:
    """An added token is plain text, but the library decodes one such as "ü" as the byte that this would spell."""
    alphabet = set(BYTE_SPELLINGS.values())
    added = vocabulary.of_type(UNKNOWN, CONTROL, USER_DEFINED).values()
    # A token's new spelling is longer, so with the longest first none is respelt twice.
    misread = sorted(
        (text for text in added if not text.isascii() and alphabet.issuperset(text)), key=len, reverse=True
    )
    return [
        _substituting(_exactly([text]), "".join(map(BYTE_SPELLINGS.__getitem__, text.encode()))) for text in misread
    ]


def _exactly(texts: Iterable[str]) -> str:
    """A pattern for a whole token that is one of these. Python's escapes are not those of the library's engine."""
    escaped = ("".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text) for text in texts)
    return rf"\A(?:{'|'.join(escaped)})\z"


def _replacing(text: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"String": text}, "content": content}


def _substituting(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _prefixing(scheme: str) -> Json:
    return {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}


def _normalizer(*steps: Json) -> Json:
    return {"type": "Sequence", "normalizers": list(steps)}


def _pre_tokenizer(*steps: Json) -> Json:
    return {"type": "Sequence", "pretokenizers": list(steps)}
