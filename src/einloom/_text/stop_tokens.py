"""The tokens that end an answer."""

from __future__ import annotations

from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._text.tokenizer import Tokenizer
from einloom._text.tokenizer_files import read_special_tokens


def read_eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> frozenset[int]:
    """The ids that end an answer: the generation config's, or else the config's, or else the tokenizer's."""
    for name in (file_names.GENERATION_CONFIG, file_names.CONFIG):
        if ids := checkpoint.settings(name).token_ids("eos_token_id"):
            return frozenset(ids)
    text = read_special_tokens(checkpoint).get("eos_token")
    ids = tokenizer.encode(text, add_special_tokens=False) if tokenizer and text else []
    return frozenset(ids if len(ids) == 1 else ())
