"""The GPT-2 family: learned positions, and matrices stored with their inputs first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from einloom import Tensor
from einloom._formats.config import Settings
from einloom.models._architecture.base import HEAD_AXES, read_equal_heads
from einloom.models._architecture.decoder import Decoder, SelfAttention
from einloom.models._architecture.layers import Activation, Weights, embedding, layer_norm, linear, mlp, read_activation
from einloom.models._architecture.lora import Layer, ParamShape


@dataclass(frozen=True)
class Gpt2(Decoder):
    ROOT = "transformer."
    EMBEDDING = "transformer.wte"
    POSITIONS = "transformer.wpe"
    BLOCKS = "transformer.h"
    FINAL_NORM = "transformer.ln_f"
    HEAD = "lm_head"
    LEFTOVERS = (".attn.bias", ".attn.masked_bias")

    activation: Activation
    scales_by_dim: bool
    scales_by_layer: bool

    def block(self, p: Weights, x: Tensor, attend: SelfAttention) -> Tensor:
        h = self.norm(p / "ln_1", x)
        parts = (p / "attn.c_attn").split("qkv_dim", "q_dim", "kv_dim", "kv_dim")
        q, k, v = (linear(part, h, "embed") for part in parts)
        x = x + linear(p / "attn.c_proj", attend(q, k, v), HEAD_AXES)
        return x + mlp(p / "mlp.c_fc", p / "mlp.c_proj", self.norm(p / "ln_2", x), self.activation)

    def norm(self, p: Weights, x: Tensor) -> Tensor:
        return layer_norm(p, x, self.norm_eps)

    def embed_tokens(self, p: Weights, ids: Tensor, positions: Tensor) -> Tensor:
        return super().embed_tokens(p, ids, positions) + embedding(p / self.POSITIONS, positions, "position")

    def attention_scale(self, layer: int) -> float:
        scale = super().attention_scale(layer) if self.scales_by_dim else 1.0
        return scale / (layer + 1) if self.scales_by_layer else scale

    def block_linears(self) -> Iterator[Layer]:
        embed, hidden = {"embed": self.embed}, {"mlp": self.mlp}
        for layer in (
            Layer("attn.c_attn", "attn_qkv", {"qkv_dim": 3 * self.embed}, embed),
            Layer("attn.c_proj", "attn_output", embed, self.q_dim),
            Layer("mlp.c_fc", "ffn_up", hidden, embed),
            Layer("mlp.c_proj", "ffn_down", embed, hidden),
        ):
            yield replace(layer, bias=True, inputs_first=True)

    def block_norms(self) -> Iterator[ParamShape]:
        return self.layer_norms("ln_1", "ln_2")

    def plain_layers(self) -> list[Layer]:
        embed, positions = {"embed": self.embed}, {"position": self.context_length}
        return [Layer(self.POSITIONS, "position_embd", embed, positions, in_block=False, is_embedding=True)]

    def outer_shapes(self) -> Iterator[ParamShape]:
        for layer in self.plain_layers():
            yield from layer.shapes()
        yield from self.layer_norms(self.FINAL_NORM)


def read_gpt2(config: Settings) -> Gpt2:
    config.allow_only("add_cross_attention", False)
    heads = read_equal_heads(config, "n_embd", "n_head")
    return Gpt2(
        **heads,
        layers=config.layer_count("n_layer"),
        mlp=config.size("n_inner", 4 * heads["embed"]),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        vocab=config.size("vocab_size"),
        context_length=config.size("n_positions", 1024),
        tied_head=config.flag("tie_word_embeddings", True),
        rope=None,
        activation=read_activation(config, "activation_function", "gelu_new"),
        scales_by_dim=config.flag("scale_attn_weights", True),
        scales_by_layer=config.flag("scale_attn_by_inverse_layer_idx", False),
    )
