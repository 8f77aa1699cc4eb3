"""MPNet: RoBERTa's positions, and for each head a learned bias by the distance between two tokens, as in T5."""

from __future__ import annotations

import einloom as el
from einloom import Tensor
from einloom.families import EncoderFamily, Module, Settings
from einloom.models._families.bert_layers import BertLayers, two_layer_head
from einloom.models._families.roberta import positions_after, usable_positions

# Transformers has these whatever the config says.
_PADDING, _BUCKETS, _FARTHEST = 1, 32, 128


class MpNet(EncoderFamily):
    root = "mpnet."
    leftovers = ("embeddings.position_ids",)
    unused = ("pooler.", "lm_head.", "classifier.", "qa_outputs.")

    def __init__(self, config: Settings) -> None:
        config.allow_only("relative_attention_num_buckets", _BUCKETS)
        self.layers = BertLayers(config)
        self.vocab = {"vocab": config.size("vocab_size")}
        self.places = {"position": config.size("max_position_embeddings", 512)}
        self.context_length = usable_positions(config, _PADDING)

    def hidden_states(self, p: Module, ids: Tensor) -> Tensor:
        layers, x, bias = self.layers, self.embed_tokens(p / "embeddings", ids), self.distance_bias(p / "encoder")
        for layer in range(layers.count):
            block = p / "encoder.layer" / layer
            x = layers.norm(block / "attention.LayerNorm", x + self.attention(block / "attention.attn", x, bias))
            x = layers.norm(block / "output.LayerNorm", x + layers.feed_forward(block, x))
        return x

    def classifier(self, p: Module, x: Tensor, labels: int) -> Tensor:
        return two_layer_head(p / "classifier", x, ("dense", "out_proj"), el.tanh, labels)

    def embed_tokens(self, p: Module, ids: Tensor) -> Tensor:
        x = p.embedding("word_embeddings", ids, self.vocab, self.layers.embed)
        placed = p.embedding("position_embeddings", positions_after(_PADDING, p, ids), self.places, self.layers.embed)
        return self.layers.norm(p / "LayerNorm", x + placed)

    def distance_bias(self, p: Module) -> Tensor:
        buckets = el.tensor([_bucket(ahead) for ahead in range(-_FARTHEST, _FARTHEST + 1)], names=("distance",))
        heads = {"kv_heads": self.layers.heads.kv_heads}
        table = p.embedding("relative_attention_bias", buckets, {"bucket": _BUCKETS}, heads)
        of_queries = p.positions.expand(key=p.positions.sizes["seq"]).transpose("seq", "key")
        ahead = el.clip(p.positions.rename(seq="key") - of_queries, -_FARTHEST, _FARTHEST).transpose("seq", "key")
        return el.take(table.transpose("kv_heads", "distance"), ahead + _FARTHEST, axis="distance")

    def attention(self, p: Module, x: Tensor, bias: Tensor) -> Tensor:
        heads, embed = self.layers.heads, self.layers.embed
        outputs = {"q": heads.q, "k": heads.kv, "v": heads.kv}
        q, k, v = (p.linear(name, x, embed, axes, bias=True) for name, axes in outputs.items())
        return p.linear("o", p.attend(q, k, v, bias=bias), heads.q, embed, bias=True)


def _bucket(ahead: int) -> int:
    """Each direction has half of them: one for each distance below 8, and then two for each doubling."""
    distance, half = abs(ahead), _BUCKETS // 2
    within = distance if distance < 8 else min(7 + (distance**2 // 8**2).bit_length(), half - 1)
    return within + half if ahead > 0 else within
