"""BERT, which MiniLM, BGE, E5 and GTE belong to."""

from __future__ import annotations

import einloom as el
from einloom import Tensor
from einloom.families import EncoderFamily, Module, Settings
from einloom.models._families.bert_layers import BertLayers, two_layer_head


class Bert(EncoderFamily):
    root = "bert."
    leftovers = ("embeddings.position_ids", "embeddings.token_type_ids")
    unused = ("pooler.", "cls.", "classifier.", "qa_outputs.")

    def __init__(self, config: Settings) -> None:
        config.allow_only("position_embedding_type", "absolute")
        self.layers = BertLayers(config)
        self.vocab = {"vocab": config.size("vocab_size")}
        self.context_length = config.size("max_position_embeddings", 512)
        self.places = {"position": self.context_length}
        self.token_types = {"token_type": config.size("type_vocab_size", 2)}

    def hidden_states(self, p: Module, ids: Tensor) -> Tensor:
        layers, x = self.layers, self.embed_tokens(p / "embeddings", ids)
        for layer in range(layers.count):
            block = p / "encoder.layer" / layer
            x = layers.norm(block / "attention.output.LayerNorm", x + layers.attention(block / "attention", x, "self"))
            x = layers.norm(block / "output.LayerNorm", x + layers.feed_forward(block, x))
        return x

    def classifier(self, p: Module, x: Tensor, labels: int) -> Tensor:
        return two_layer_head(p, x, ("bert.pooler.dense", "classifier"), el.tanh, labels)

    def embed_tokens(self, p: Module, ids: Tensor) -> Tensor:
        embed, types = self.layers.embed, el.zeros_like(p.positions) if p.token_types is None else p.token_types
        x = p.embedding("word_embeddings", ids, self.vocab, embed)
        placed = p.embedding("position_embeddings", self.positions(p, ids), self.places, embed)
        typed = p.embedding("token_type_embeddings", types, self.token_types, embed)
        return self.layers.norm(p / "LayerNorm", x + typed + placed)

    def positions(self, p: Module, ids: Tensor) -> Tensor:
        return p.positions
