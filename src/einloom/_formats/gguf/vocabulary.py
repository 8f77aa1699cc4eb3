"""A GGUF file's tokens and what each is for.

Converters have often marked tokens wrongly, so llama.cpp also knows some by their spelling. The same rules hold here.
"""

from __future__ import annotations

from collections.abc import Mapping

from einloom._formats.config import Settings
from einloom._records import record

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5

# The roles, as the keys spell them, each with the tokens that take it if the file names none.
_SPELLINGS = {
    "bos": (),
    "eos": (),
    "eot": (),
    "eom": (),
    "unknown": (),
    "padding": (),
    "seperator": (),
    "fim_pre": (
        "<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>", "<|code_prefix|>",
        "<|prefix|>",
    ),
    "fim_suf": (
        "<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>", "<|code_suffix|>",
        "<|suffix|>",
    ),
    "fim_mid": (
        "<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>", "<|code_middle|>",
        "<|middle|>",
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}  # fmt: skip
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file names one EOS, although chat models end a turn with any of these.
_ENDINGS = (
    "</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|end|>", "<|im_end|>",
    "<|ifm|im_end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<EOT>", "_<EOT>", "[EOT]", "<end_of_turn>", "<turn|>",
    "<end_of_utterance>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "[e~[",
)  # fmt: skip
# An answer in OpenAI's Harmony format is several messages, whose markers must stay in its text.
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


@record
class Vocabulary:
    tokens: list[str]
    types: list[int]
    ids: dict[str, int]
    roles: dict[str, int]  # only those that a token has
    endings: frozenset[int]  # of an answer

    def token_for(self, role: str) -> str | None:
        return self.tokens[self.roles[role]] if role in self.roles else None

    def of_type(self, *types: int) -> dict[int, str]:
        return {number: self.tokens[number] for number, type_ in enumerate(self.types) if type_ in types}


def read_vocabulary(metadata: Settings, default_roles: Mapping[str, int]) -> Vocabulary:
    tokens = metadata.texts("tokenizer.ggml.tokens")
    types = list(metadata.integers("tokenizer.ggml.token_type")) or [NORMAL] * len(tokens)
    if not tokens or len(types) != len(tokens):
        metadata.invalid("tokenizer.ggml.tokens", "a list with an entry for each token_type")
    ids = {token: number for number, token in enumerate(tokens)}

    roles = {}
    for role, spellings in _SPELLINGS.items():
        number = next(iter(metadata.token_ids(f"tokenizer.ggml.{role}_token_id")), default_roles.get(role))
        if number is not None and 0 <= number < len(tokens):  # an id outside the vocabulary stands for none
            roles[role] = number
        elif known := [ids[text] for text in spellings if text in ids]:
            roles[role] = known[0]
            types[known[0]] = CONTROL

    corrected = {text: type_ for text, type_ in _types_by_spelling(ids).items() if text in ids}
    endings = {roles[role] for role in _ENDING_ROLES if role in roles}
    for text, type_ in corrected.items():
        types[ids[text]] = type_
        if type_ == CONTROL:
            endings.add(ids[text])
    return Vocabulary(tokens, types, ids, roles, frozenset(endings))


def _types_by_spelling(ids: Mapping[str, int]) -> dict[str, int]:
    """The control tokens among these end an answer."""
    types = dict.fromkeys(_ENDINGS, CONTROL) | dict.fromkeys(_HARMONY_MARKERS, USER_DEFINED)
    if ("<|call|>" in ids or "<|calls|>" in ids) and ("<|return|>" in ids or "<|flush|>" in ids):
        types["<|end|>"] = USER_DEFINED  # it ends only one of the answer's messages
    if "<|tool_response>" in ids:
        types["</s>"] = NORMAL  # to Gemma it is an HTML tag
    return types
