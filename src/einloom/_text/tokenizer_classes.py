"""The tokenizer classes of Transformers, as far as they decide ids and text.

A class with a name of its own takes little more than the vocabulary from tokenizer.json. It builds the steps around
that itself, from tokenizer_config.json, and the two files often disagree.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import field, replace
from typing import Any

from einloom._formats.config import Settings
from einloom._records import record

Backend = Any  # a tokenizers.Tokenizer, whose library is imported only when there is text

_SPACE = "▁"
_END_OF_TEXT = "<|endoftext|>"
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Each of these occurs in a tokenizer.json of one kind only, so the kind is known without parsing megabytes.
_BYTE_LEVEL, _WORD_PIECE, _UNIGRAM = b'"ByteLevel"', b'"max_input_chars_per_word"', b'"unk_id"'


@record
class TokenizerClass:
    # Gives a backend with no added tokens, from the file's, the settings and the unknown token.
    rebuild: Callable[[Backend, Settings, str | None], Backend] | None = None
    fits: Callable[[bytes], bool] = lambda definition: True
    named_tokens: Mapping[str, str | None] = field(default_factory=dict)  # where the settings name none
    framing: tuple[tuple[str, ...], tuple[str, ...]] | None = None  # the roles before and after a text, or the file's
    resets_special_tokens: bool = False  # they lose flags such as lstrip
    pair_framing: str = "$A $B:1"  # the roles around two texts, each with its token type
    gives_types: bool = False  # whether the model is told those types


AS_IN_THE_FILE = TokenizerClass()


def choose_class(config: Settings, settings: Settings, definition: bytes) -> TokenizerClass:
    """AutoTokenizer's choice, unless that class is for another kind of vocabulary, of which it would make nonsense."""
    family = config.text("model_type", "")
    name = settings.text("tokenizer_class", "") or config.text("tokenizer_class", "")
    # Many Qwen2 checkpoints name a wrong class, so Transformers believes only those that come with code.
    if family == "qwen2" and not _has_own_code(settings):
        name = ""
    if family == "modernbert":  # likewise, and it has no class of its own
        return AS_IN_THE_FILE
    chosen = _CLASSES.get(name.removesuffix("Fast"), AS_IN_THE_FILE) if name else _USUAL.get(family, AS_IN_THE_FILE)
    is_only_assumed_bert = not name and chosen is _BERT and "cls_token" not in settings
    if not chosen.fits(definition) or (is_only_assumed_bert and b'"[CLS]"' not in definition):
        return AS_IN_THE_FILE
    return chosen


def name_of_class(kind: TokenizerClass) -> str | None:
    return next((name for name, each in _CLASSES.items() if each is kind), None)


def _has_own_code(settings: Settings) -> bool:
    classes = settings.values.get("auto_map")
    return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)


def _around_the_model(stored: Backend, **options: object) -> Backend:
    """The two share the vocabulary and the merges, which would take as long to build again as they took to read."""
    import tokenizers

    backend = tokenizers.Tokenizer(stored.model)
    for name, value in options.items():
        setattr(backend.model, name, value)
    if stored.post_processor is not None:
        backend.post_processor = stored.post_processor
    return backend


def _bpe(stored: Backend, byte_fallback: bool, unknown: str | None = None) -> Backend:
    plain = dict.fromkeys(("dropout", "continuing_subword_prefix", "end_of_word_suffix"))
    return _around_the_model(
        stored, **plain, unk_token=unknown, byte_fallback=byte_fallback, fuse_unk=byte_fallback, ignore_merges=False
    )


def _gpt2(stored: Backend, settings: Settings, unknown: str | None) -> Backend:
    from tokenizers import decoders, pre_tokenizers

    backend = _bpe(stored, byte_fallback=False)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.flag("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()
    return backend


def _gpt_neox(stored: Backend, settings: Settings, unknown: str | None) -> Backend:
    from tokenizers import normalizers

    backend = _gpt2(stored, settings, unknown)
    backend.normalizer = normalizers.NFC()
    return backend


def _qwen2(stored: Backend, settings: Settings, unknown: str | None) -> Backend:
    from tokenizers import Regex, pre_tokenizers

    backend = _gpt_neox(stored, settings, unknown)
    words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=settings.flag("add_prefix_space", False), use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return backend


def _llama(stored: Backend, settings: Settings, unknown: str | None) -> Backend:
    backend = _bpe(stored, byte_fallback=True)
    if not settings.flag("add_prefix_space", True):
        return _with_marked_spaces(backend, "never", strips=False)
    # The legacy way also puts a space after each added token.
    return _with_marked_spaces(backend, "always" if settings.flag("legacy", False) else "first", strips=True)


def _code_llama(stored: Backend, settings: Settings, unknown: str | None) -> Backend:
    prepends = "first" if settings.flag("add_prefix_space", True) else "never"
    return _with_marked_spaces(_bpe(stored, byte_fallback=True, unknown=unknown), prepends, strips=True)


def _gemma(stored: Backend, settings: Settings, unknown: str | None) -> Backend:
    from tokenizers import normalizers

    backend = _with_marked_spaces(_bpe(stored, byte_fallback=True, unknown=unknown), "never", strips=False)
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    return backend


def _with_marked_spaces(backend: Backend, prepends: str, strips: bool) -> Backend:
    from tokenizers import decoders, pre_tokenizers

    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=prepends, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strips else steps)
    return backend


def _bert(stored: Backend, settings: Settings, unknown: str | None) -> Backend:
    from tokenizers import decoders, normalizers, pre_tokenizers

    backend = _around_the_model(stored, continuing_subword_prefix="##", max_input_chars_per_word=100)
    # One that the vocabulary lacks would fail at the first unknown word.
    if unknown is not None and backend.token_to_id(unknown) is not None:
        backend.model.unk_token = unknown
    lowers_case = settings.flag("do_lower_case", True)
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
        strip_accents=settings.flag("strip_accents", lowers_case),
        lowercase=lowers_case,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _xlm_roberta(stored: Backend, settings: Settings, unknown: str | None) -> Backend:
    from tokenizers import decoders, normalizers, pre_tokenizers

    backend = _around_the_model(stored)
    tables = [step for step in normalizer_steps(stored) if isinstance(step, normalizers.Precompiled)]
    if tables:
        backend.normalizer = tables[0]
    prepends = "always" if settings.flag("add_prefix_space", True) else "never"
    marking = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=prepends)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marking])
    backend.decoder = decoders.Metaspace(_SPACE, prepend_scheme=prepends)
    return backend


def normalizer_steps(backend: Backend) -> list[Any]:
    from tokenizers import normalizers

    normalizer = backend.normalizer
    if isinstance(normalizer, normalizers.Sequence):
        return [normalizer[index] for index in range(len(normalizer))]
    return [] if normalizer is None else [normalizer]


def _is_word_piece(definition: bytes) -> bool:
    return _WORD_PIECE in definition


def _is_unigram(definition: bytes) -> bool:
    return _UNIGRAM in definition


def is_bpe(definition: bytes) -> bool:
    return b'"merges"' in definition and not _is_word_piece(definition) and not _is_unigram(definition)


def _is_byte_level_bpe(definition: bytes) -> bool:
    return _BYTE_LEVEL in definition and is_bpe(definition)


def _is_sentence_piece_bpe(definition: bytes) -> bool:
    return _BYTE_LEVEL not in definition and is_bpe(definition)


def _roles(**tokens: str | None) -> dict[str, str | None]:
    return {f"{role}_token": token for role, token in tokens.items()}


_LLAMA_TOKENS = _roles(bos="<s>", eos="</s>", unk="<unk>")
_INFILLING_TOKENS = _roles(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>", fill="<FILL_ME>")
_GPT2_TOKENS = _roles(bos=_END_OF_TEXT, eos=_END_OF_TEXT, unk=_END_OF_TEXT, pad=None)
_ROBERTA_TOKENS = _LLAMA_TOKENS | _roles(sep="</s>", cls="<s>", pad="<pad>", mask="<mask>")
_BERT_TOKENS = _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_BETWEEN_CLS_AND_SEP = (("cls_token",), ("sep_token",))

_GPT2 = TokenizerClass(_gpt2, _is_byte_level_bpe, _GPT2_TOKENS)
_GPT_NEOX = TokenizerClass(_gpt_neox, _is_byte_level_bpe, _GPT2_TOKENS | _roles(pad="<|padding|>"), framing=((), ()))
_QWEN2 = TokenizerClass(
    _qwen2, _is_byte_level_bpe, _GPT2_TOKENS | _roles(bos=None, pad=_END_OF_TEXT), resets_special_tokens=True
)
_BERT = TokenizerClass(
    _bert,
    _is_word_piece,
    _BERT_TOKENS,
    _BETWEEN_CLS_AND_SEP,
    pair_framing="cls_token $A sep_token $B:1 sep_token:1",
    gives_types=True,
)
_ROBERTA = TokenizerClass(
    _gpt2,
    _is_byte_level_bpe,
    _ROBERTA_TOKENS,
    _BETWEEN_CLS_AND_SEP,
    pair_framing="cls_token $A sep_token sep_token $B sep_token",
)
_XLM_ROBERTA = TokenizerClass(
    _xlm_roberta,
    _is_unigram,
    _ROBERTA_TOKENS,
    (("bos_token",), ("eos_token",)),
    pair_framing="bos_token $A eos_token eos_token $B eos_token",
)
_MPNET = replace(_ROBERTA, rebuild=_bert, fits=_is_word_piece, named_tokens=_ROBERTA_TOKENS | _roles(unk="[UNK]"))
_LIKE_BERT = ("Bert", "Electra", "ConvBert", "MobileBert", "SqueezeBert")

_CLASSES = {
    "LlamaTokenizer": TokenizerClass(_llama, _is_sentence_piece_bpe, _LLAMA_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(
        _code_llama,
        _is_sentence_piece_bpe,
        _LLAMA_TOKENS | _INFILLING_TOKENS,
        framing=(("bos_token",), ()),
        pair_framing="bos_token $A bos_token:1 $B:1",
    ),
    "GemmaTokenizer": TokenizerClass(
        _gemma, _is_sentence_piece_bpe, _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
    ),
    "GPT2Tokenizer": _GPT2,
    "GPTNeoXTokenizer": _GPT_NEOX,
    "Qwen2Tokenizer": _QWEN2,
    "RobertaTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": _XLM_ROBERTA,
    "MPNetTokenizer": _MPNET,
    "DistilBertTokenizer": replace(_BERT, gives_types=False),
    **{f"{name}Tokenizer": _BERT for name in _LIKE_BERT},
}
# By model_type.
_USUAL = {
    "gpt2": _GPT2,
    "gpt_neox": _GPT_NEOX,
    "qwen2": _QWEN2,
    "qwen3": _QWEN2,
    "bert": _BERT,
    "distilbert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _XLM_ROBERTA,
    "mpnet": _MPNET,
}
