"""ModernBERT: RoPE, a gated MLP, norms before each part, and two layers with a window to each without."""

from __future__ import annotations

from einloom import Tensor
from einloom.families import EncoderFamily, Module, Settings, read_rope
from einloom.models._families.parts import (
    FULL,
    SLIDING,
    layer_norm,
    read_activation,
    read_equal_heads,
    read_layer_types,
)


class ModernBert(EncoderFamily):
    root = "model."
    unused = ("head.", "decoder.", "classifier.")

    def __init__(self, config: Settings) -> None:
        config = config.with_defaults(max_position_embeddings=8192)
        config.allow_only("is_causal", False)
        self.heads = read_equal_heads(config, "hidden_size", "num_attention_heads")
        if self.heads.dim % 2:
            config.invalid("hidden_size", f"an even multiple of num_attention_heads ({self.heads.kv_heads})")
        self.vocab = {"vocab": config.size("vocab_size")}
        self.embed = {"embed": config.size("hidden_size")}
        self.mlp = {"mlp": config.size("intermediate_size", 1152)}
        self.context_length = config.size("max_position_embeddings")
        self.activation = read_activation(config, "hidden_activation", "gelu")
        self.norm_eps, self.norm_bias = config.number("norm_eps", 1e-5), config.flag("norm_bias", False)
        self.attention_bias, self.mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
        self.read_reach(config)

        config.allow_only("classifier_pooling", "cls", "mean")
        self.pooling = "mean" if config.text("classifier_pooling", "cls") == "mean" else "first"
        self.head_activation = read_activation(config, "classifier_activation", "gelu")
        self.head_bias = config.flag("classifier_bias", False)

    def read_reach(self, config: Settings) -> None:
        layers, period = config.layer_count("num_hidden_layers"), config.size("global_attn_every_n_layers", 3)
        self.kinds = read_layer_types(config, [SLIDING if n % period else FULL for n in range(layers)], FULL, SLIDING)
        to_each_side = config.count("sliding_window", config.size("local_attention", 128) // 2)
        self.windows = {FULL: None, SLIDING: to_each_side + 1}
        thetas = {FULL: config.number("global_rope_theta", 160_000), SLIDING: config.number("local_rope_theta", 10_000)}
        self.ropes = {
            kind: read_rope(config.with_values(rope_theta=theta), self.heads.dim, layer_type=kind)
            for kind, theta in thetas.items()
        }

    def hidden_states(self, p: Module, ids: Tensor) -> Tensor:
        x = self.norm(p / "embeddings.norm", p.embedding("embeddings.tok_embeddings", ids, self.vocab, self.embed))
        for layer, kind in enumerate(self.kinds):
            block = p / "layers" / layer
            x = x + self.attention(block / "attn", self.norm(block / "attn_norm", x) if layer else x, kind)
            x = x + self.feed_forward(block / "mlp", self.norm(block / "mlp_norm", x))
        return self.norm(p / "final_norm", x)

    def classifier(self, p: Module, x: Tensor, labels: int) -> Tensor:
        pooled = p.linear("head.dense", x, self.embed, {"pooled": x.sizes["embed"]}, bias=self.head_bias, exact=True)
        hidden = self.norm(p / "head.norm", self.head_activation(pooled).rename(pooled="embed"))
        return p.linear("classifier", hidden, self.embed, {"label": labels}, bias=True, exact=True)

    def attention(self, p: Module, x: Tensor, kind: str) -> Tensor:
        fused, rope = {"qkv_dim": [self.heads.q, self.heads.kv, self.heads.kv]}, self.ropes[kind]
        q, k, v = p.fused_linear("Wqkv", x, self.embed, fused, bias=self.attention_bias)
        attended = p.attend(p.rotate(q, rope), p.rotate(k, rope), v, window=self.windows[kind])
        return p.linear("Wo", attended, self.heads.q, self.embed, bias=self.attention_bias)

    def feed_forward(self, p: Module, x: Tensor) -> Tensor:
        gate, up = p.fused_linear("Wi", x, self.embed, {"gate_up": [self.mlp, self.mlp]}, bias=self.mlp_bias)
        return p.linear("Wo", self.activation(gate) * up, self.mlp, self.embed, bias=self.mlp_bias)

    def norm(self, p: Module, x: Tensor) -> Tensor:
        return layer_norm(p, x, self.norm_eps, bias=self.norm_bias)
