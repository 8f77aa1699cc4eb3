"""DistilBERT: a BERT without token types, under other names."""

from __future__ import annotations

from einloom import Tensor, nn
from einloom.families import EncoderFamily, Module, Settings
from einloom.models._families.bert_layers import two_layer_head
from einloom.models._families.parts import layer_norm, read_activation, read_equal_heads

_NORM_EPS = 1e-12


class DistilBert(EncoderFamily):
    root = "distilbert."
    leftovers = ("embeddings.position_ids",)
    unused = (
        "vocab_transform.",
        "vocab_layer_norm.",
        "vocab_projector.",
        "pre_classifier.",
        "classifier.",
        "qa_outputs.",
    )

    def __init__(self, config: Settings) -> None:
        config.allow_only("is_causal", False)
        self.heads = read_equal_heads(config, "dim", "n_heads")
        self.vocab = {"vocab": config.size("vocab_size")}
        self.embed = {"embed": config.size("dim")}
        self.mlp = {"mlp": config.size("hidden_dim", 3072)}
        self.layers = config.layer_count("n_layers")
        self.context_length = config.size("max_position_embeddings", 512)
        self.activation = read_activation(config, "activation", "gelu")

    def hidden_states(self, p: Module, ids: Tensor) -> Tensor:
        x = self.embed_tokens(p / "embeddings", ids)
        for layer in range(self.layers):
            block = p / "transformer.layer" / layer
            x = layer_norm(block / "sa_layer_norm", x + self.attention(block / "attention", x), _NORM_EPS)
            x = layer_norm(block / "output_layer_norm", x + self.feed_forward(block / "ffn", x), _NORM_EPS)
        return x

    def classifier(self, p: Module, x: Tensor, labels: int) -> Tensor:
        return two_layer_head(p, x, ("pre_classifier", "classifier"), nn.relu, labels)

    def embed_tokens(self, p: Module, ids: Tensor) -> Tensor:
        """Sinusoidal positions are stored as a table too."""
        x = p.embedding("word_embeddings", ids, self.vocab, self.embed)
        placed = p.embedding("position_embeddings", p.positions, {"position": self.context_length}, self.embed)
        return layer_norm(p / "LayerNorm", x + placed, _NORM_EPS)

    def attention(self, p: Module, x: Tensor) -> Tensor:
        outputs = {"q_lin": self.heads.q, "k_lin": self.heads.kv, "v_lin": self.heads.kv}
        q, k, v = (p.linear(name, x, self.embed, axes, bias=True) for name, axes in outputs.items())
        return p.linear("out_lin", p.attend(q, k, v), self.heads.q, self.embed, bias=True)

    def feed_forward(self, p: Module, x: Tensor) -> Tensor:
        hidden = self.activation(p.linear("lin1", x, self.embed, self.mlp, bias=True))
        return p.linear("lin2", hidden, self.mlp, self.embed, bias=True)
