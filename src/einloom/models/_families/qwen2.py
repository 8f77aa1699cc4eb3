"""Qwen2 and Qwen2.5: a Llama with biased queries, keys and values."""

from __future__ import annotations

from einloom.families import Settings
from einloom.models._families.llama import LlamaLike
from einloom.models._families.parts import FULL, SLIDING, read_windows


class Qwen2(LlamaLike):
    qkv_bias = True

    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(num_key_value_heads=32, max_position_embeddings=32_768, sliding_window=4096)
        config.allow_only("use_mrope", False)
        super().__init__(config)
        # Published configs name a window and then switch it off, or start it after the last layer.
        if not config.flag("use_sliding_window", False):
            if SLIDING in config.texts("layer_types"):
                config.invalid("layer_types", f"all {FULL} without use_sliding_window")
            config = config.with_values(sliding_window=None)
        first = config.real("max_window_layers", 28) if "sliding_window" in config else self.layers
        self.windows = read_windows(config, [FULL if layer < first else SLIDING for layer in range(self.layers)])
