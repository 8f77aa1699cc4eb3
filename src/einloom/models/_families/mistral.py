"""Mistral: a Llama whose layers may all have a window."""

from __future__ import annotations

from einloom.families import Settings
from einloom.models._families.llama import LlamaLike
from einloom.models._families.parts import FULL, SLIDING, read_windows


class Mistral(LlamaLike):
    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096)
        super().__init__(config)
        self.windows = read_windows(config, [SLIDING if "sliding_window" in config else FULL] * self.layers)
