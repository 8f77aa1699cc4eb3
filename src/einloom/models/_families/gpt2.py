"""GPT-2: learned positions, and matrices stored with their inputs first."""

from __future__ import annotations

from einloom import Tensor
from einloom.families import DecoderFamily, Module, Settings
from einloom.models._families.parts import layer_norm, read_activation, read_equal_heads


class Gpt2(DecoderFamily):
    root = "transformer."
    leftovers = (".attn.bias", ".attn.masked_bias")

    def __init__(self, config: Settings) -> None:
        config.allow_only("add_cross_attention", False)
        self.heads = read_equal_heads(config, "n_embd", "n_head")
        self.vocab = {"vocab": config.size("vocab_size")}
        self.embed = {"embed": config.size("n_embd")}
        self.mlp = {"mlp": config.size("n_inner", 4 * config.size("n_embd"))}
        self.layers = config.layer_count("n_layer")
        self.context_length = config.size("n_positions", 1024)
        self.tied_head = config.flag("tie_word_embeddings", True)
        self.norm_eps = config.number("layer_norm_epsilon", 1e-5)
        self.activation = read_activation(config, "activation_function", "gelu_new")
        self.scale = self.heads.dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        self.scales_by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)

    def hidden_states(self, p: Module, ids: Tensor) -> Tensor:
        p = p / "transformer"
        x = p.embedding("wte", ids, self.vocab, self.embed)
        x = x + p.embedding("wpe", p.positions, {"position": self.context_length}, self.embed)
        for layer in range(self.layers):
            block = p / "h" / layer
            x = x + self.attention(block / "attn", layer_norm(block / "ln_1", x, self.norm_eps), layer)
            x = x + self.feed_forward(block / "mlp", layer_norm(block / "ln_2", x, self.norm_eps))
        return layer_norm(p / "ln_f", x, self.norm_eps)

    def head(self, p: Module, x: Tensor) -> Tensor:
        return p.linear("lm_head", x, self.embed, self.vocab, tied_to="transformer.wte" if self.tied_head else None)

    def attention(self, p: Module, x: Tensor, layer: int) -> Tensor:
        fused = {"qkv_dim": [self.heads.q, self.heads.kv, self.heads.kv]}
        q, k, v = p.fused_linear("c_attn", x, self.embed, fused, bias=True, inputs_first=True)
        attended = p.attend(q, k, v, scale=self.scale / (layer + 1) if self.scales_by_layer else self.scale)
        return p.linear("c_proj", attended, self.heads.q, self.embed, bias=True, inputs_first=True)

    def feed_forward(self, p: Module, x: Tensor) -> Tensor:
        hidden = self.activation(p.linear("c_fc", x, self.embed, self.mlp, bias=True, inputs_first=True))
        return p.linear("c_proj", hidden, self.mlp, self.embed, bias=True, inputs_first=True)
