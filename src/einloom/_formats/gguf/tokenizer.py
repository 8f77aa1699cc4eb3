"""A GGUF file's vocabulary and chat templates, as the documents of a Hugging Face checkpoint.

The aim is llama.cpp's token ids, which is why Unicode is normalised only where llama.cpp does it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from einloom._formats import file_names
from einloom._formats.config import Settings
from einloom._formats.gguf import tokenizer_steps as steps
from einloom._formats.gguf.tokenizer_steps import Json
from einloom._formats.gguf.vocabulary import CONTROL, UNKNOWN, USER_DEFINED, Vocabulary, read_vocabulary
from einloom._formats.sampling import sampling_of_gguf


class _VocabularyKind(NamedTuple):
    steps: Callable[[Settings, Vocabulary], Json]
    default_roles: Mapping[str, int]


# By tokenizer.ggml.model.
_KINDS = {
    "gpt2": _VocabularyKind(steps.bpe_steps, {}),
    "gemma4": _VocabularyKind(steps.bpe_steps, {}),
    "llama": _VocabularyKind(steps.sentence_piece_steps, {"unknown": 0, "bos": 1, "eos": 2}),
    "t5": _VocabularyKind(steps.unigram_steps, {"padding": 0, "eos": 1, "unknown": 2}),
    "bert": _VocabularyKind(steps.word_piece_steps, {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102}),
}
_NAMED_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Files do not say which tokens swallow the blanks beside them, so llama.cpp goes by the model.
_PRE_OF_SWALLOWING_MASK = ("jina-v2-de", "jina-v2-es", "jina-v2-code")
_ARCHITECTURES_OF_SWALLOWING_MASK = ("nomic-bert-moe", "jina-bert-v3")
NOT_SWALLOWING_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_documents(metadata: Settings) -> dict[str, Json]:
    kind = metadata.text("tokenizer.ggml.model", "none")
    metadata.allow_only("tokenizer.ggml.model", *_KINDS, "none", "no_vocab")
    if kind not in _KINDS:
        return {}
    vocabulary = read_vocabulary(metadata, _KINDS[kind].default_roles)
    named = {key: vocabulary.token_for(role) for key, role in _NAMED_ROLES.items() if role in vocabulary.roles}
    return {
        file_names.TOKENIZER: {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": _added_tokens(metadata, vocabulary),
            "post_processor": _framing(vocabulary, *_framing_roles(metadata, kind)),
            **_KINDS[kind].steps(metadata, vocabulary),
        },
        file_names.TOKENIZER_CONFIG: {
            "tokenizer_class": "PreTrainedTokenizerFast",
            file_names.KEEPS_GGUF_IDS: True,
            **named,
            **_chat_templates(metadata),
        },
        file_names.GENERATION_CONFIG: {
            "bos_token_id": vocabulary.roles.get("bos"),
            "eos_token_id": sorted(vocabulary.endings),
            **sampling_of_gguf(metadata.values),
        },
    }


def _added_tokens(metadata: Settings, vocabulary: Vocabulary) -> list[Json]:
    name = metadata.text("general.name", "").lower()
    is_phi3 = "phi-3" in name or "phi3" in name
    mask_swallows = (
        metadata.values.get("tokenizer.ggml.pre") in _PRE_OF_SWALLOWING_MASK
        or metadata.values.get("general.architecture") in _ARCHITECTURES_OF_SWALLOWING_MASK
    )
    return [
        {
            "id": number,
            "content": token,
            "special": vocabulary.types[number] != USER_DEFINED,
            "lstrip": (token == "<mask>" and mask_swallows) or (token == "[MASK]" and "modern-bert" in name),
            "rstrip": is_phi3 and token not in NOT_SWALLOWING_IN_PHI3,
            "single_word": False,
            "normalized": False,
        }
        for number, token in vocabulary.of_type(UNKNOWN, CONTROL, USER_DEFINED).items()
        if token
    ]


def _framing_roles(metadata: Settings, kind: str) -> tuple[list[str], list[str]]:
    """Those of the tokens that go before a text, and after it."""
    if kind == "bert":
        return ["bos"], ["seperator"]
    usually_starts = kind == "llama" or (kind == "gpt2" and steps.read_pre_tokenizer(metadata).adds_bos)
    # Early Gemma 4 files wrongly say that there is no BOS.
    starts = kind == "gemma4" or metadata.flag("tokenizer.ggml.add_bos_token", usually_starts)
    ends = metadata.flag("tokenizer.ggml.add_eos_token", kind == "t5")
    return ["bos"] if starts else [], ["eos"] if ends else []


def _framing(vocabulary: Vocabulary, roles_before: list[str], roles_after: list[str]) -> Json:
    before = [token for role in roles_before if (token := vocabulary.token_for(role)) is not None]
    after = [token for role in roles_after if (token := vocabulary.token_for(role)) is not None]

    def framed(text: str) -> list[Json]:
        start, end = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in side] for side in (before, after))
        return [*start, {"Sequence": {"id": text, "type_id": 0}}, *end]

    special = {token: {"id": token, "ids": [vocabulary.ids[token]], "tokens": [token]} for token in (*before, *after)}
    return {
        "type": "TemplateProcessing",
        "single": framed("A"),
        "pair": framed("A") + framed("B"),
        "special_tokens": special,
    }


def _chat_templates(metadata: Settings) -> Json:
    if not (default := metadata.text("tokenizer.chat_template", "")):
        return {}
    if not (for_tools := metadata.text("tokenizer.chat_template.tool_use", "")):
        return {"chat_template": default}
    return {"chat_template": [{"name": "default", "template": default}, {"name": "tool_use", "template": for_tools}]}
