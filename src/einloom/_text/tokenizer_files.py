"""A checkpoint's tokenizer and its named tokens, from the files that describe them."""

from __future__ import annotations

from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._text.tokenizer import Tokenizer

_SPECIAL_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    if file_names.TOKENIZER not in checkpoint.documents:
        return None
    path = checkpoint.folder / file_names.TOKENIZER
    return Tokenizer(checkpoint.documents[file_names.TOKENIZER].decode(), path)


def read_special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """The text of each special token by its role, such as "bos_token"."""
    tokens = {}
    for name in (file_names.SPECIAL_TOKENS, file_names.TOKENIZER_CONFIG):
        settings = checkpoint.settings(name)
        for role in _SPECIAL_TOKEN_ROLES:
            if isinstance(settings.values.get(role), dict):
                tokens[role] = settings.section(role).text("content")
            elif role in settings:
                tokens[role] = settings.text(role)
    return tokens
