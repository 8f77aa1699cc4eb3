"""The Llama family, which SmolLM and TinyLlama belong to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from einloom import Tensor, nn
from einloom._formats.config import Settings
from einloom.models._architecture.base import HEAD_AXES
from einloom.models._architecture.decoder import Decoder, SelfAttention
from einloom.models._architecture.layers import Weights, gated_mlp, linear
from einloom.models._architecture.lora import Layer, ParamShape
from einloom.models._architecture.rope import read_rope


@dataclass(frozen=True)
class Llama(Decoder):
    ROOT = "model."
    EMBEDDING = "model.embed_tokens"
    BLOCKS = "model.layers"
    FINAL_NORM = "model.norm"
    HEAD = "lm_head"
    LEFTOVERS = (".rotary_emb.inv_freq",)

    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    def block(self, p: Weights, x: Tensor, attend: SelfAttention) -> Tensor:
        q, k, v = self.project(p / "self_attn", self.norm(p / "input_layernorm", x))
        x = x + linear(p / "self_attn" / "o_proj", attend(q, k, v), HEAD_AXES)
        return x + gated_mlp(p / "mlp", self.norm(p / "post_attention_layernorm", x))

    def project(self, p: Weights, x: Tensor) -> list[Tensor]:
        return [linear(p / name, x, "embed") for name in ("q_proj", "k_proj", "v_proj")]

    def norm(self, p: Weights, x: Tensor) -> Tensor:
        return nn.rms_norm(x, p["weight"], axis="embed", eps=self.norm_eps)

    def block_linears(self) -> Iterator[Layer]:
        embed, mlp = {"embed": self.embed}, {"mlp": self.mlp}
        yield Layer("self_attn.q_proj", "attn_q", self.q_dim, embed, bias=self.qkv_bias)
        yield Layer("self_attn.k_proj", "attn_k", self.kv_dim, embed, bias=self.qkv_bias)
        yield Layer("self_attn.v_proj", "attn_v", self.kv_dim, embed, bias=self.qkv_bias)
        yield Layer("self_attn.o_proj", "attn_output", embed, self.q_dim, bias=self.output_bias)
        yield Layer("mlp.gate_proj", "ffn_gate", mlp, embed, bias=self.mlp_bias)
        yield Layer("mlp.up_proj", "ffn_up", mlp, embed, bias=self.mlp_bias)
        yield Layer("mlp.down_proj", "ffn_down", embed, mlp, bias=self.mlp_bias)

    def block_norms(self) -> Iterator[ParamShape]:
        yield "input_layernorm.weight", {"embed": self.embed}
        yield "post_attention_layernorm.weight", {"embed": self.embed}

    def outer_shapes(self) -> Iterator[ParamShape]:
        yield f"{self.FINAL_NORM}.weight", {"embed": self.embed}


def read_llama(config: Settings) -> Llama:
    shared, biased = read_llama_like(config), config.flag("attention_bias", False)
    if config.size("sliding_window", shared["context_length"]) < shared["context_length"]:
        config.unsupported("sliding_window", "einloom attends to the whole context")
    return Llama(**shared, qkv_bias=biased, output_bias=biased, mlp_bias=config.flag("mlp_bias", False))


def read_llama_like(config: Settings) -> dict[str, Any]:
    """The fields that Llama's relatives read alike. Absent options take Transformers' defaults for Llama."""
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
    return {
        "vocab": config.size("vocab_size"),
        "embed": embed,
        "layers": config.layer_count("num_hidden_layers"),
        "kv_heads": kv_heads,
        "group": heads // kv_heads,
        "dim": dim,
        "mlp": config.size("intermediate_size"),
        "context_length": context_length,
        "tied_head": config.flag("tie_word_embeddings", False),
        "rope": read_rope(config, dim, context_length),
        "norm_eps": config.number("rms_norm_eps", 1e-6),
    }
