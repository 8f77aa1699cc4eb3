"""How a text is split into words before BPE merges them, for each name in `tokenizer.ggml.pre`.

A GGUF file holds only the name. The patterns give llama.cpp's words, also where those differ from the words of the
model's own tokenizer: llama.cpp tells capitals from small letters only in ASCII, for example.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from einloom._records import record


@record
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces of the one before; what it does not match is a piece too
    ignores_merges: bool = False  # a word that is in the vocabulary is that token, whatever the merges would make
    adds_bos: bool = False  # unless the file says otherwise
    is_byte_level: bool = True  # or else tokens are spelt as in SentencePiece, with ▁ and <0xNN>

    def splits(self) -> list[dict[str, Any]]:
        """The patterns as steps of a tokenizer.json."""
        return [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]


def _either(*patterns: str) -> str:
    return "|".join(patterns)


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or sign that a word takes along
_WORD = _LEAD + r"\p{L}+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}+"
_THREE_DIGITS = r"\p{N}{1,3}"
# Only a number's first group can be short. The first alternative spares the later ones a look to the number's end.
_THOUSANDS = r"(?<=\p{N})\p{N}{3}|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SIGNS_AND_BREAKS = _SIGNS + r"[\r\n]*"
_SIGNS_AND_SLASHES = _SIGNS + r"[\r\n/]*"
_BREAKS = r"\s*[\r\n]+"
_BLANKS = r"\s+(?!\S)|\s+"  # the last blank of a run is left for the word that follows
_SPACING = _either(_BREAKS, _BLANKS)
_LINES = r"[^\n]+|\n+"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"


def _gpt4_like(word: str = _WORD, number: str = _DIGIT, signs: str = _SIGNS_AND_BREAKS, spacing: str = _SPACING) -> str:
    return _either(_CONTRACTION, word, number, signs, spacing)


_GPT2 = _either("'s|'t|'re|'ve|'m|'ll|'d", r" ?\p{L}+", r" ?\p{N}+", _SIGNS, r"\s+(?!\S)")
_QWEN2 = _gpt4_like()
_LLAMA3 = _gpt4_like(number=_THREE_DIGITS)

# A word ends where a capital follows a small letter.
_CAPITAL, _SMALL = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"(?:{_LEAD}{_CAPITAL}*{_SMALL}+|{_LEAD}{_CAPITAL}+{_SMALL}*)"
_GPT4O = _either(f"{_CASED_WORD}(?:{_CONTRACTION})?", _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACING)
_TEKKEN = _either(_CASED_WORD, _DIGIT, _SIGNS_AND_SLASHES, _SPACING)
_TEKKEN_THOUSANDS = _either(_CASED_WORD, _THOUSANDS, _SIGNS_AND_SLASHES, _SPACING)
_MARKED_WORD = _LEAD + r"[\p{L}\p{M}]+"
_CONTRACTED_WORD = f"{_MARKED_WORD}(?:{_CONTRACTION})?"

_DEEPSEEK3_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_SYMBOLS = r" ?[\p{P}\p{S}]+"
_DEEPSEEK3 = _either(_DEEPSEEK3_WORD, _SYMBOLS + r"[\r\n]*", _SPACING)
_DEEPSEEK_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
# The letters that have a case, as DeepSeek listed them.
_DEEPSEEK_LETTERS = (
    r"A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    r"\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    r"\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    r"\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    r"\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    r"\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    r"\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    r"\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    r"\uff41-\uff5a\x{10400}-\x{1044f}\x{104b0}-\x{104d3}\x{104d8}-\x{104fb}\x{10c80}-\x{10cb2}\x{10cc0}-\x{10cf2}"
    r"\x{118a0}-\x{118df}\x{1e900}-\x{1e943}"
)

_BLOOM = r" ?[^()|\s.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_JAIS_BLANKS = _either(*(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")), r"\s")
# The text before a number stays with its first group.
_TEXT_AND_THOUSANDS = rf"(?<=\p{{N}})\p{{N}}{{3}}|\P{{N}}*+(?:{_THOUSANDS})?"
_AFMOE_SCRIPTS = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf\u4e00-\ufaff"
    r"\uff65-\uff9f]+"
)
_YOUTU_SCRIPTS = _either(
    r"[\uac00-\ud7a3\u3131-\u318e]+",
    r"[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+",
    r"[\u3105-\u312f]+",
    _HAN_AND_KANA,
)
_HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}\x{2f800}-\x{2fa1f}"
_KIMI_WORD = rf"{_LEAD}[\p{{L}}&&[^{_HAN}]]+(?:{_CONTRACTION})?"


def _split_by(*patterns: str) -> PreTokenizer:
    return PreTokenizer(patterns)


def _whole_words(*patterns: str, adds_bos: bool = False) -> PreTokenizer:
    return PreTokenizer(patterns, ignores_merges=True, adds_bos=adds_bos)


_BY_LINES = PreTokenizer((_LINES,), is_byte_level=False)

# Among names that split alike, the first is the best known.
_NAMES: dict[str, PreTokenizer] = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": _split_by(_GPT2),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _split_by(_DIGIT, _GPT2),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge bailingmoe "
    "bailingmoe2 llada-moe": _split_by(_QWEN2),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": _whole_words(_LLAMA3, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": _split_by(_LLAMA3),
    "glm4 glm5": _whole_words(_LLAMA3),
    "tekken pixtral": _whole_words(_TEKKEN, adds_bos=True),
    "tekken-num3": _whole_words(_TEKKEN_THOUSANDS, adds_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": _split_by(_GPT4O),
    "inkling2 granite-embed-multi-97m": _whole_words(_GPT4O),
    "qwen35": _split_by(_gpt4_like(word=_MARKED_WORD, signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _split_by(_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3),
    "deepseek-coder": _split_by(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT),
    "deepseek-llm": _split_by(
        r"[\r\n]",
        rf"\s?[{_DEEPSEEK_LETTERS}]+",
        r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
        r"\s+\z",
        _DEEPSEEK_SCRIPTS,
        _DIGITS,
    ),
    "falcon": _split_by(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "default": _split_by(r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}"),
    "bloom poro-chat gpt3-finnish": _split_by(_BLOOM),
    "viking": _split_by(_BLOOM, _DIGIT),
    "seed-coder": _split_by(_gpt4_like(signs=_SIGNS)),
    "ufakzeka": _split_by(_either(_WORD, _DIGIT, _SIGNS_AND_BREAKS, _SPACING)),
    "laguna": _split_by(_LINES, _QWEN2),
    "jais-2": _split_by(_gpt4_like(number=_THREE_DIGITS, spacing=_either(_BREAKS, _JAIS_BLANKS))),
    "minicpm5": _whole_words(_THREE_DIGITS, _gpt4_like(number=_DIGITS)),
    "k2-horizon": _split_by(_gpt4_like(word=_LEAD + r"[\p{L}\p{M}\u200c\u200d]+", number=_THREE_DIGITS)),
    "kimi-k2": _split_by(_either(f"[{_HAN}]+", _KIMI_WORD, _THREE_DIGITS, _SIGNS_AND_BREAKS, _SPACING)),
    "exaone-moe": _split_by(
        _gpt4_like(word=_LEAD + r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*", signs=_SIGNS + r"[\r\n/]?"),
    ),
    "tiny_aya cohere2moe": _split_by(
        _TEXT_AND_THOUSANDS, _either(_CONTRACTED_WORD, _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACING)
    ),
    "afmoe": _split_by(_TEXT_AND_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3),
    "youtu": _whole_words(_YOUTU_SCRIPTS, _either(_CONTRACTED_WORD, _DIGIT, _SIGNS_AND_SLASHES, _SPACING)),
    "flint": _split_by(_THREE_DIGITS, _HAN_AND_KANA, _either(_CONTRACTED_WORD, _SYMBOLS + r"[\r\n]*", _SPACING)),
    "spark2_5": _split_by(_THREE_DIGITS, _HAN_AND_KANA, _either(_DEEPSEEK3_WORD, _SYMBOLS, r"[\r\n]", _BLANKS), _DIGIT),
    "superbpe": _split_by(_DIGITS, "(?=(?:[0-9]{3})+(?![0-9]))"),
    "zonos3": _split_by(_either(_THREE_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)")),
    "chameleon": replace(
        _split_by(
            "<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2
        ),
        adds_bos=True,
    ),
    "gemma4 granite-embed-multi-311m": replace(_BY_LINES, adds_bos=True),
    "sarvam-moe domyn-small": _BY_LINES,
}

PRE_TOKENIZERS: dict[str, PreTokenizer] = {name: entry for names, entry in _NAMES.items() for name in names.split()}
