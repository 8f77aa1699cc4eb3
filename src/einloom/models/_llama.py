"""The Llama family, which SmolLM and TinyLlama belong to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from einloom import Tensor, nn
from einloom._checkpoints.config import Settings
from einloom.models._decoder import HEAD_AXES, Decoder, ParamShape, SelfAttention
from einloom.models._layers import Weights, gated_mlp, linear
from einloom.models._lora import Layer
from einloom.models._rope import read_rope


@dataclass(frozen=True)
class Llama(Decoder):
    EMBEDDING = "model.embed_tokens"
    BLOCKS = "model.layers"
    FINAL_NORM = "model.norm"
    HEAD = "lm_head"

    mlp: int
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool

    def block(self, p: Weights, x: Tensor, attend: SelfAttention) -> Tensor:
        h = self.norm(p / "input_layernorm", x)
        q, k, v = (linear(p / "self_attn" / name, h, "embed") for name in ("q_proj", "k_proj", "v_proj"))
        x = x + linear(p / "self_attn" / "o_proj", attend(q, k, v), HEAD_AXES)
        return x + gated_mlp(p / "mlp", self.norm(p / "post_attention_layernorm", x))

    def norm(self, p: Weights, x: Tensor) -> Tensor:
        return nn.rms_norm(x, p["weight"], axis="embed", eps=self.norm_eps)

    def block_linears(self) -> Iterator[Layer]:
        embed, mlp = {"embed": self.embed}, {"mlp": self.mlp}
        q_dim, kv_dim = {"q_dim": self.kv_heads * self.group * self.dim}, {"kv_dim": self.kv_heads * self.dim}
        yield Layer("self_attn.q_proj", "attn_q", q_dim, embed)
        yield Layer("self_attn.k_proj", "attn_k", kv_dim, embed)
        yield Layer("self_attn.v_proj", "attn_v", kv_dim, embed)
        yield Layer("self_attn.o_proj", "attn_output", embed, q_dim)
        yield Layer("mlp.gate_proj", "ffn_gate", mlp, embed)
        yield Layer("mlp.up_proj", "ffn_up", mlp, embed)
        yield Layer("mlp.down_proj", "ffn_down", embed, mlp)

    def block_shapes(self) -> Iterator[ParamShape]:
        yield "input_layernorm.weight", {"embed": self.embed}
        yield "post_attention_layernorm.weight", {"embed": self.embed}
        for layer in self.block_linears():
            yield f"{layer.name}.weight", {**layer.outputs, **layer.inputs}
            if self.mlp_bias if layer.name.startswith("mlp.") else self.attention_bias:
                yield f"{layer.name}.bias", dict(layer.outputs)


def read_llama(config: Settings) -> Llama:
    """Absent options take Transformers' defaults."""
    config.allow_only("hidden_act", "silu", "swish")
    embed, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if "head_dim" not in config and embed % (2 * heads):
        config.invalid("hidden_size", f"an even multiple of num_attention_heads ({heads})")
    dim = config.size("head_dim", embed // heads)
    if dim % 2:
        config.invalid("head_dim", "even")
    context_length = config.size("max_position_embeddings", 2048)
    if config.size("sliding_window", context_length) < context_length:
        config.unsupported("sliding_window", "einloom attends to the whole context")
    return Llama(
        vocab=config.size("vocab_size"),
        embed=embed,
        layers=config.size("num_hidden_layers"),
        kv_heads=kv_heads,
        group=heads // kv_heads,
        dim=dim,
        context_length=context_length,
        tied_head=config.flag("tie_word_embeddings", False),
        rope=read_rope(config, dim, context_length),
        mlp=config.size("intermediate_size"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        attention_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
    )
