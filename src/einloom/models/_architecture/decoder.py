"""The decoder-only transformer that the families of language models share."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import einloom as el
from einloom import Tensor, nn
from einloom._engine.kv_cache import CacheShape, LayerCache
from einloom._engine.stepper import Params
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.layers import Weights, attention, embedding, linear, positions_of
from einloom.models._architecture.lora import Layer
from einloom.models._architecture.rope import RotaryPositions


@dataclass
class SelfAttention:
    """Causal attention of one layer. With a cache, calling it advances `cache`."""

    rotation: tuple[Tensor, Tensor] | None  # the cosines and sines of rotary positions
    scale: float
    precision: str
    cache: LayerCache | None = None
    start: Tensor | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.rotation:
            q, k = nn.rope(q, *self.rotation, axis="dim"), nn.rope(k, *self.rotation, axis="dim")
        k, v = k.rename(seq="key"), v.rename(seq="key")
        attend = partial(attention, self.precision, causal=True, scale=self.scale)
        if self.cache is None or self.start is None:
            return attend(q, k, v)
        self.cache, filled = self.cache.write(k, v, self.start), self.start + q.sizes["seq"]
        return attend(q, self.cache.keys, self.cache.values, kv_length=filled)


@dataclass(frozen=True)
class Decoder(Architecture):
    """A family fills in its block, its norm, and the names and shapes of its parameters."""

    EMBEDDING: ClassVar[str]
    FINAL_NORM: ClassVar[str]
    HEAD: ClassVar[str]

    vocab: int
    tied_head: bool
    rope: RotaryPositions | None

    @abstractmethod
    def block(self, p: Weights, x: Tensor, attend: SelfAttention) -> Tensor: ...

    @abstractmethod
    def norm(self, p: Weights, x: Tensor) -> Tensor: ...

    def embed_tokens(self, p: Weights, ids: Tensor, positions: Tensor) -> Tensor:
        return embedding(p / self.EMBEDDING, ids, "vocab")

    def attention_scale(self, layer: int) -> float:
        return float(self.dim**-0.5)

    def logits(self, params: Params, ids: Tensor) -> Tensor:
        p = self.weights(params)
        return self._head(p, self._whole_sequence(p, ids))

    def loss(self, params: Params, ids: Tensor, labels: Tensor) -> Tensor:
        p = self.weights(params)
        # Slicing before the head leaves its contraction next to the loss, and the compiler fuses that pair.
        x = self._whole_sequence(p, ids)[{"seq": slice(None, -1)}]
        return nn.cross_entropy(self._head(p, x), labels[{"seq": slice(1, None)}], axis="vocab")

    def summed_loss(self, params: Params, ids: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
        """Of predicting `targets` at `positions`, which count along the rows of `ids` laid end to end."""
        p = self.weights(params)
        x = el.take(self._whole_sequence(p, ids).merge_axes(("batch", "seq"), "token"), positions, axis="token")
        return nn.cross_entropy(self._head(p, x), targets, axis="vocab", reduction="sum")

    def next_logits(
        self, params: Params, ids: Tensor, cache: list[LayerCache], start: Tensor
    ) -> tuple[Tensor, list[LayerCache]]:
        # The maximum changes nothing, but shows a back end that no position is negative.
        p, positions = self.weights(params), el.maximum(start, 0).expand_like(ids) + positions_of(ids)
        layers = [replace(plain, cache=own, start=start) for plain, own in zip(self._attention(positions), cache)]
        x = self._blocks(p, ids, positions, layers)
        return self._head(p, x[{"seq": -1}]), [layer.cache for layer in layers if layer.cache]

    @property
    def cache_shape(self) -> CacheShape:
        dtype = "float16" if self.precision == "float32" and self.weights_per_block > 1 else self.precision
        return CacheShape(self.layers, self.kv_heads, self.dim, self.context_length, dtype)

    def outer_layers(self) -> tuple[list[Layer], list[Layer]]:
        vocab, embed = {"vocab": self.vocab}, {"embed": self.embed}
        table = Layer(self.EMBEDDING, "token_embd", embed, vocab, in_block=False, is_embedding=True)
        return [table], [Layer(self.HEAD, "output", vocab, embed, in_block=False)]

    @property
    def aliases(self) -> dict[str, str]:
        return {f"{self.HEAD}.weight": f"{self.EMBEDDING}.weight"} if self.tied_head else {}

    def untied(self) -> Decoder:
        return replace(self, tied_head=False)

    @property
    def resizable_weights(self) -> tuple[str, ...]:
        return f"{self.EMBEDDING}.weight", f"{self.HEAD}.weight"

    @property
    def resizable_rows(self) -> int:
        return self.vocab

    def resized(self, rows: int) -> Decoder:
        return replace(self, vocab=rows)

    def _attention(self, positions: Tensor) -> list[SelfAttention]:
        rotation = self.rope.cos_and_sin(positions) if self.rope else None
        return [SelfAttention(rotation, self.attention_scale(layer), self.precision) for layer in range(self.layers)]

    def _whole_sequence(self, p: Weights, ids: Tensor) -> Tensor:
        positions = positions_of(ids)
        return self._blocks(p, ids, positions, self._attention(positions))

    def _blocks(self, p: Weights, ids: Tensor, positions: Tensor, layers: list[SelfAttention]) -> Tensor:
        x = self.embed_tokens(p, ids, positions)
        for layer, attend in enumerate(layers):
            x = self.block(p / self.BLOCKS / layer, x, attend)
        return x

    def _head(self, p: Weights, x: Tensor) -> Tensor:
        return linear(p / self.HEAD, self.norm(p / self.FINAL_NORM, x), "embed")
