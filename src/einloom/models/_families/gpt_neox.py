"""The GPT-NeoX family, which Pythia belongs to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from einloom import Tensor
from einloom._formats.config import Settings
from einloom.models._architecture.base import HEAD_AXES, read_equal_heads
from einloom.models._architecture.decoder import Decoder, SelfAttention
from einloom.models._architecture.layers import Activation, Weights, layer_norm, linear, mlp, read_activation
from einloom.models._architecture.lora import Layer, ParamShape
from einloom.models._architecture.rope import read_partial_rope


@dataclass(frozen=True)
class GptNeoX(Decoder):
    ROOT = "gpt_neox."
    EMBEDDING = "gpt_neox.embed_in"
    BLOCKS = "gpt_neox.layers"
    FINAL_NORM = "gpt_neox.final_layer_norm"
    HEAD = "embed_out"
    LEFTOVERS = (".rotary_emb.inv_freq", ".attention.bias", ".attention.masked_bias")
    RENAMINGS = (("embed_out", "lm_head"),)

    activation: Activation
    attention_bias: bool
    parallel_residual: bool

    def block(self, p: Weights, x: Tensor, attend: SelfAttention) -> Tensor:
        fused = linear(p / "attention.query_key_value", self.norm(p / "input_layernorm", x), "embed")
        q, k, v = (fused[{"qkv": part}] for part in range(3))
        attended = x + linear(p / "attention.dense", attend(q.expand(group=1), k, v), HEAD_AXES)
        h = self.norm(p / "post_attention_layernorm", x if self.parallel_residual else attended)
        return attended + mlp(p / "mlp.dense_h_to_4h", p / "mlp.dense_4h_to_h", h, self.activation)

    def norm(self, p: Weights, x: Tensor) -> Tensor:
        return layer_norm(p, x, self.norm_eps)

    @property
    def merged_axes(self) -> dict[str, dict[str, int]]:
        return super().merged_axes | {"qkv_dim": {"kv_heads": self.kv_heads, "qkv": 3, "dim": self.dim}}

    def block_linears(self) -> Iterator[Layer]:
        embed, hidden = {"embed": self.embed}, {"mlp": self.mlp}
        yield Layer("attention.query_key_value", "attn_qkv", {"qkv_dim": 3 * self.embed}, embed, self.attention_bias)
        yield Layer("attention.dense", "attn_output", embed, self.q_dim, self.attention_bias)
        yield Layer("mlp.dense_h_to_4h", "ffn_up", hidden, embed, bias=True)
        yield Layer("mlp.dense_4h_to_h", "ffn_down", embed, hidden, bias=True)

    def block_norms(self) -> Iterator[ParamShape]:
        return self.layer_norms("input_layernorm", "post_attention_layernorm")

    def outer_shapes(self) -> Iterator[ParamShape]:
        return self.layer_norms(self.FINAL_NORM)

    def spellings(self, name: str) -> list[str]:
        return [name, "lm_head.weight"] if name == f"{self.HEAD}.weight" else super().spellings(name)


def read_gpt_neox(config: Settings) -> GptNeoX:
    heads = read_equal_heads(config, "hidden_size", "num_attention_heads")
    context_length = config.size("max_position_embeddings", 2048)
    return GptNeoX(
        **heads,
        layers=config.layer_count("num_hidden_layers"),
        mlp=config.size("intermediate_size"),
        norm_eps=config.number("layer_norm_eps", 1e-5),
        vocab=config.size("vocab_size"),
        context_length=context_length,
        tied_head=config.flag("tie_word_embeddings", False),
        rope=read_partial_rope(config, heads["dim"], context_length),
        activation=read_activation(config, "hidden_act", "gelu"),
        attention_bias=config.flag("attention_bias", True),
        parallel_residual=config.flag("use_parallel_residual", True),
    )
