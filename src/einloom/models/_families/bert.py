"""The BERT family, which MiniLM, BGE, E5 and GTE belong to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from einloom import Tensor
from einloom._formats.config import Settings
from einloom.models._architecture.encoder import Encoder, read_encoder_fields
from einloom.models._architecture.layers import embedding, positions_of, updated_weight
from einloom.models._architecture.lora import Layer, ParamShape


@dataclass(frozen=True)
class Bert(Encoder):
    ROOT = "bert."
    BLOCKS = "encoder.layer"
    PROJECTIONS = "attention.self"
    LEFTOVERS = ("embeddings.position_ids", "embeddings.token_type_ids")
    OTHER_HEADS = ("pooler.", "cls.", "classifier.", "qa_outputs.")
    RESIZED_HEADS = ("cls.predictions.bias", "cls.predictions.decoder.")

    vocab: int
    token_types: int

    def hidden_states(self, params: Mapping[str, Tensor], ids: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._encode(params, ids, positions_of(ids), None if mask is None else mask.rename(seq="key"), None)

    def packed_states(self, params: Mapping[str, Tensor], ids: Tensor, positions: Tensor, texts: Tensor) -> Tensor:
        """For texts laid end to end along `seq`. A token attends to those with the same number in `texts`."""
        return self._encode(params, ids, positions, None, texts)

    def _encode(
        self, params: Mapping[str, Tensor], ids: Tensor, positions: Tensor, mask: Tensor | None, segments: Tensor | None
    ) -> Tensor:
        root = self.weights(params)
        p = root / "embeddings"
        first_type = updated_weight(p / "token_type_embeddings")[{"token_type": 0}]
        x = embedding(p / "word_embeddings", ids, "vocab") + first_type
        x = self.norm(p / "LayerNorm", x + embedding(p / "position_embeddings", positions, "position"))
        for layer in range(self.layers):
            p = root / self.BLOCKS / layer
            x = self.norm(p / "attention.output.LayerNorm", x + self.attention(p, x, mask, segments))
            x = self.norm(p / "output.LayerNorm", x + self.feed_forward(p, x))
        return x

    def block_norms(self) -> Iterator[ParamShape]:
        return self.layer_norms("attention.output.LayerNorm", "output.LayerNorm")

    def outer_layers(self) -> tuple[list[Layer], list[Layer]]:
        vocab, embed = {"vocab": self.vocab}, {"embed": self.embed}
        return [Layer("embeddings.word_embeddings", "token_embd", embed, vocab, in_block=False, is_embedding=True)], []

    def plain_layers(self) -> list[Layer]:
        table = partial(Layer, outputs={"embed": self.embed}, in_block=False, is_embedding=True)
        return [
            table("embeddings.position_embeddings", "position_embd", inputs={"position": self.context_length}),
            table("embeddings.token_type_embeddings", "token_types", inputs={"token_type": self.token_types}),
        ]

    def outer_shapes(self) -> Iterator[ParamShape]:
        for layer in self.plain_layers():
            yield from layer.shapes()
        yield from self.layer_norms("embeddings.LayerNorm")

    @property
    def resizable_weights(self) -> tuple[str, ...]:
        return ("embeddings.word_embeddings.weight",)

    @property
    def resizable_rows(self) -> int:
        return self.vocab

    def resized(self, rows: int) -> Bert:
        return replace(self, vocab=rows)


def read_bert(config: Settings) -> Bert:
    config.allow_only("position_embedding_type", "absolute")
    return Bert(
        **read_encoder_fields(config),
        qkv_bias=True,
        vocab=config.size("vocab_size"),
        context_length=config.size("max_position_embeddings", 512),
        token_types=config.size("type_vocab_size", 2),
    )
