"""The tokens that end an answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._text.tokenizer import Tokenizer


class StopTokens(NamedTuple):
    of_text: frozenset[int]  # the generation config's, or else the config's, or else the tokenizer's EOS
    tokenizer_eos: int | None

    @property
    def of_chat(self) -> frozenset[int]:
        """A chat model's config often still names the end of a document, while its tokenizer names that of a turn."""
        return self.of_text if self.tokenizer_eos is None else self.of_text | {self.tokenizer_eos}

    def to_append(self, is_chat: bool) -> list[int]:
        """The one that is to end a text which has none, if there is one."""
        ids = self.of_chat if is_chat else self.of_text
        return [self.tokenizer_eos] if self.tokenizer_eos is not None and self.tokenizer_eos in ids else sorted(ids)[:1]


def read_stop_tokens(
    checkpoint: Checkpoint, tokenizer: Tokenizer | None, special_tokens: Mapping[str, str], vocab_size: int
) -> StopTokens:
    spelling = special_tokens.get("eos_token")
    own = tokenizer._id_of(spelling) if tokenizer and spelling else None
    if own is not None and own >= vocab_size:  # a tokenizer class adds its usual EOS, whether the model has it or not
        own = None
    config = checkpoint.settings(file_names.CONFIG)
    for settings in (checkpoint.settings(file_names.GENERATION_CONFIG), config, config.section("text_config")):
        if ids := settings.token_ids("eos_token_id"):
            return StopTokens(frozenset(ids), own)
    return StopTokens(frozenset(() if own is None else [own]), own)
