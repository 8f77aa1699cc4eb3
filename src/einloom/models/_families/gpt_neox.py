"""GPT-NeoX, which Pythia belongs to. Only the first features of a head turn, and the MLP may run beside attention."""

from __future__ import annotations

from einloom import Tensor
from einloom.families import DecoderFamily, Module, Settings, read_rope
from einloom.models._families.parts import layer_norm, read_activation, read_equal_heads


class GptNeoX(DecoderFamily):
    root = "gpt_neox."
    leftovers = (".rotary_emb.inv_freq", ".attention.bias", ".attention.masked_bias")
    renamings = (("embed_out", "lm_head"),)

    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(max_position_embeddings=2048)
        self.heads = read_equal_heads(config, "hidden_size", "num_attention_heads")
        self.vocab = {"vocab": config.size("vocab_size")}
        self.embed = {"embed": config.size("hidden_size")}
        self.mlp = {"mlp": config.size("intermediate_size")}
        self.layers = config.layer_count("num_hidden_layers")
        self.context_length = config.size("max_position_embeddings", 2048)
        self.tied_head = config.flag("tie_word_embeddings", False)
        self.norm_eps = config.number("layer_norm_eps", 1e-5)
        self.activation = read_activation(config, "hidden_act", "gelu")
        self.attention_bias = config.flag("attention_bias", True)
        self.parallel_residual = config.flag("use_parallel_residual", True)
        self.read_positions(config)

    def read_positions(self, config: Settings) -> None:
        """It has older names for RoPE's settings."""
        dim, share, theta = self.heads.dim, config.number("rotary_pct", 0.25), config.number("rotary_emb_base", 1e4)
        newer = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
        newer.allow_only("mrope_section")
        if "partial_rotary_factor" not in newer and (share > 1 or int(dim * share) % 2 or not int(dim * share)):
            config.invalid("rotary_pct", f"a share of the head's {dim} features that is an even number of them")
        # Transformers ignores these two at the top of such a config, where some of its versions wrote copies.
        config.allow_only("partial_rotary_factor", newer.number("partial_rotary_factor", share))
        config.allow_only("rope_theta", newer.number("rope_theta", theta))
        self.rope = read_rope(config.with_values(rope_theta=theta), dim, share=share)

    def hidden_states(self, p: Module, ids: Tensor) -> Tensor:
        p = p / "gpt_neox"
        x = p.embedding("embed_in", ids, self.vocab, self.embed)
        for layer in range(self.layers):
            x = self.block(p / "layers" / layer, x)
        return layer_norm(p / "final_layer_norm", x, self.norm_eps)

    def head(self, p: Module, x: Tensor) -> Tensor:
        return p.linear("embed_out", x, self.embed, self.vocab, tied_to="gpt_neox.embed_in" if self.tied_head else None)

    def block(self, p: Module, x: Tensor) -> Tensor:
        attended = x + self.attention(p / "attention", layer_norm(p / "input_layernorm", x, self.norm_eps))
        h = layer_norm(p / "post_attention_layernorm", x if self.parallel_residual else attended, self.norm_eps)
        hidden = self.activation(p.linear("mlp.dense_h_to_4h", h, self.embed, self.mlp, bias=True))
        return attended + p.linear("mlp.dense_4h_to_h", hidden, self.mlp, self.embed, bias=True)

    def attention(self, p: Module, x: Tensor) -> Tensor:
        by_head = {"qkv_dim": {"kv_heads": self.heads.kv_heads, "qkv": 3, "dim": self.heads.dim}}
        fused = p.linear("query_key_value", x, self.embed, by_head, bias=self.attention_bias)
        q, k, v = (fused[{"qkv": part}] for part in range(3))
        attended = p.attend(p.rotate(q.expand(group=1), self.rope), p.rotate(k, self.rope), v)
        return p.linear("dense", attended, self.heads.q, self.embed, bias=self.attention_bias)
