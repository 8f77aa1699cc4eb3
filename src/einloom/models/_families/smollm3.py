"""SmolLM3: a Llama in which every fourth layer knows no positions."""

from __future__ import annotations

from einloom import Tensor
from einloom.families import Module, Settings
from einloom.models._families.llama import LlamaLike
from einloom.models._families.parts import FULL, SLIDING, read_windows


class SmolLm3(LlamaLike):
    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(
            num_key_value_heads=4, max_position_embeddings=32_768, rope_theta=2e6, tie_word_embeddings=True
        )
        super().__init__(config)
        self.qkv_bias = self.output_bias = config.flag("attention_bias", False)
        self.mlp_bias = config.flag("mlp_bias", False)
        # Despite its name, the list has a 1 for each layer with RoPE.
        interval, listed = config.size("no_rope_layer_interval", 4), config.integers("no_rope_layers")
        if listed and len(listed) < self.layers:
            config.invalid("no_rope_layers", f"a list with a 0 or a 1 for each of the {self.layers} layers")
        self.has_rope = [bool(listed[layer] if listed else (layer + 1) % interval) for layer in range(self.layers)]
        slides = config.flag("use_sliding_window", False) and "sliding_window" in config
        self.windows = read_windows(config, [SLIDING if slides and not own else FULL for own in self.has_rope])

    def rotate(self, p: Module, x: Tensor, layer: int) -> Tensor:
        return super().rotate(p, x, layer) if self.has_rope[layer] else x
