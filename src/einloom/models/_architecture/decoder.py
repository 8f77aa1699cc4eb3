"""The decoder-only transformer that the families of language models share."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import einloom as el
from einloom import Tensor, nn
from einloom._engine.layer_state import LayerPages, PagedState, StepBatch
from einloom._engine.stepper import Params
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.layers import Weights, attention, embedding, linear, positions_of
from einloom.models._architecture.lora import Layer
from einloom.models._architecture.rope import RotaryPositions


@dataclass
class SelfAttention:
    """Causal attention of one layer: over whole sequences, or in a step of the engine, where it writes to `pages`."""

    rotation: tuple[Tensor, Tensor] | None  # the cosines and sines of rotary positions
    scale: float
    precision: str
    pages: LayerPages | None = None
    batch: StepBatch | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.rotation:
            q, k = nn.rope(q, *self.rotation, axis="dim"), nn.rope(k, *self.rotation, axis="dim")
        if self.pages is None or self.batch is None:
            return attention(self.precision, q, k.rename(seq="key"), v.rename(seq="key"), causal=True, scale=self.scale)
        self.pages = self.pages.written(k, v, self.batch)
        return self.pages.attend(q.astype(self.precision).astype(q.dtype), self.batch, self.scale)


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

    def step(self, params: Params, state: list[LayerPages], batch: StepBatch) -> tuple[Tensor, list[LayerPages]]:
        # This changes nothing, but shows a back end that no position is negative.
        positions = el.maximum(batch.positions.astype("int32"), 0)
        layers = [replace(plain, pages=own, batch=batch) for plain, own in zip(self._attention(positions), state)]
        p = self.weights(params)
        x = self._blocks(replace(p, adapters=batch.adapters), batch.ids, positions, layers)
        x, adapters = (el.take(each, batch.rows, axis="seq") for each in (x, batch.adapters))
        return self._head(replace(p, adapters=adapters), x), [layer.pages for layer in layers if layer.pages]

    def stackable_factors(self, params: Params) -> Params:
        """The adapter's, as `step` reads them once the engine has stacked them."""
        rounded = "bfloat16" if self.rounds_products else "float32"
        factors: Params = {}
        for update in self.updates.values():
            factors |= update.stackable(params, "float32" if update.layer.is_embedding else rounded)
        return factors

    @property
    def layer_states(self) -> tuple[PagedState, ...]:
        dtype = "float16" if self.precision == "float32" and self.weights_per_block > 1 else self.precision
        return (PagedState(self.kv_heads, self.dim, dtype),) * self.layers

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
