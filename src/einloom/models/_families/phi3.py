"""Phi-3 and Phi-4: a Llama with fused matrices, whose longer contexts come from LongRoPE."""

from __future__ import annotations

from einloom import Tensor
from einloom.families import Module, Settings, read_rope
from einloom.models._families.llama import LlamaLike
from einloom.models._families.parts import read_window


class Phi3(LlamaLike):
    def __init__(self, config: Settings) -> None:
        super().__init__(
            config.with_defaults(max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
        )
        self.windows = [read_window(config)] * self.layers

    def read_positions(self, config: Settings) -> None:
        for key in ("rope_scaling", "rope_parameters"):
            rope = config.section(key).values
            if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its first names for LongRoPE
                config = config.with_values(**{key: {**rope, "rope_type": "longrope"}})
        self.rope = read_rope(config, self.heads.dim, share=1.0)

    def project(self, p: Module, x: Tensor) -> list[Tensor]:
        return p.fused_linear("qkv_proj", x, self.embed, {"qkv_dim": [self.heads.q, self.heads.kv, self.heads.kv]})

    def feed_forward(self, p: Module, x: Tensor, layer: int) -> Tensor:
        gate, up = p.fused_linear("gate_up_proj", x, self.embed, {"gate_up": [self.mlp, self.mlp]})
        return p.linear("down_proj", self.activation(gate) * up, self.mlp, self.embed)
