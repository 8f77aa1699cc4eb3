"""The decoder-only transformer that model families share, as pure functions of a flat dict of parameters.

Axes: batch, seq (queries), key (keys), embed, kv_heads, group (query heads per KV head), dim, mlp, vocab.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import einloom as el
from einloom import Tensor, nn
from einloom._generation.kv_cache import CacheShape, LayerCache
from einloom._generation.stepper import Params
from einloom.models._layers import Weights, embedding, linear
from einloom.models._lora import Layer, LowRank
from einloom.models._rope import Rope

HEAD_AXES = ("kv_heads", "group", "dim")

# A parameter's name in the checkpoint, and its axes in their stored order.
ParamShape = tuple[str, dict[str, int]]


@dataclass
class SelfAttention:
    """Causal attention of one layer, with rotary positions. With a cache, calling it advances `cache`."""

    cos: Tensor
    sin: Tensor
    cache: LayerCache | None = None
    start: Tensor | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q = nn.rope(q, self.cos, self.sin, axis="dim")
        k = nn.rope(k, self.cos, self.sin, axis="dim")
        k, v = k.rename(seq="key"), v.rename(seq="key")
        if self.cache is None or self.start is None:
            return nn.attention(q, k, v, causal=True)
        self.cache = self.cache.write(k, v, self.start)
        return nn.attention(q, self.cache.keys, self.cache.values, causal=True, kv_length=self.start + q.sizes["seq"])


@dataclass(frozen=True)
class Decoder(ABC):
    """A family fills in its block, its norm, and the names and shapes of its parameters."""

    EMBEDDING: ClassVar[str]
    BLOCKS: ClassVar[str]
    FINAL_NORM: ClassVar[str]
    HEAD: ClassVar[str]

    vocab: int
    embed: int
    layers: int
    kv_heads: int
    group: int
    dim: int
    context_length: int
    tied_head: bool
    rope: Rope
    updates: Mapping[str, LowRank] = field(default_factory=dict, kw_only=True)  # an adapter's, by layer

    @abstractmethod
    def block(self, p: Weights, x: Tensor, attend: SelfAttention) -> Tensor: ...

    @abstractmethod
    def norm(self, p: Weights, x: Tensor) -> Tensor: ...

    @abstractmethod
    def block_linears(self) -> Iterator[Layer]: ...

    @abstractmethod
    def block_shapes(self) -> Iterator[ParamShape]: ...

    def logits(self, params: Params, ids: Tensor) -> Tensor:
        p = self._weights(params)
        return self._head(p, self._whole_sequence(p, ids))

    def loss(self, params: Params, ids: Tensor, labels: Tensor) -> Tensor:
        p = self._weights(params)
        # Slicing before the head leaves its contraction next to the loss, and the compiler fuses that pair.
        x = self._whole_sequence(p, ids)[{"seq": slice(None, -1)}]
        return nn.cross_entropy(self._head(p, x), labels[{"seq": slice(1, None)}], axis="vocab")

    def summed_loss(self, params: Params, ids: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
        """Of predicting `targets` at `positions`, which count along the rows of `ids` laid end to end."""
        p = self._weights(params)
        x = el.take(self._whole_sequence(p, ids).merge_axes(("batch", "seq"), "token"), positions, axis="token")
        return nn.cross_entropy(self._head(p, x), targets, axis="vocab", reduction="sum")

    def next_logits(
        self, params: Params, ids: Tensor, cache: list[LayerCache], start: Tensor
    ) -> tuple[Tensor, list[LayerCache]]:
        p = self._weights(params)
        cos, sin = self.rope.cos_and_sin(start.expand_like(ids) + _positions(ids))
        attention = [SelfAttention(cos, sin, layer, start) for layer in cache]
        x = self._blocks(p, ids, attention)
        return self._head(p, x[{"seq": -1}]), [layer.cache for layer in attention if layer.cache]

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.layers, self.kv_heads, self.dim, self.context_length)

    @property
    def split_axes(self) -> dict[str, int]:
        """The axes that shards divide, and in steps of how many elements: a KV head stays with all its query heads."""
        return {"kv_heads": 1, "q_dim": self.group * self.dim, "kv_dim": self.dim, "mlp": 1, "vocab": 1}

    def param_shapes(self) -> Iterator[ParamShape]:
        yield f"{self.EMBEDDING}.weight", {"vocab": self.vocab, "embed": self.embed}
        for layer in range(self.layers):
            for name, axes in self.block_shapes():
                yield f"{self.BLOCKS}.{layer}.{name}", axes
        yield f"{self.FINAL_NORM}.weight", {"embed": self.embed}
        if not self.tied_head:
            yield f"{self.HEAD}.weight", {"vocab": self.vocab, "embed": self.embed}
        for update in self.updates.values():
            yield from update.shapes().items()

    def adaptable_layers(self) -> Iterator[Layer]:
        vocab, embed = {"vocab": self.vocab}, {"embed": self.embed}
        yield Layer(self.EMBEDDING, "token_embd", embed, vocab, in_block=False, is_embedding=True)
        for number in range(self.layers):
            for layer in self.block_linears():
                yield replace(layer, name=f"{self.BLOCKS}.{number}.{layer.name}", role=f"blk.{number}.{layer.role}")
        yield Layer(self.HEAD, "output", vocab, embed, in_block=False)

    @property
    def aliases(self) -> dict[str, str]:
        return {f"{self.HEAD}.weight": f"{self.EMBEDDING}.weight"} if self.tied_head else {}

    def _weights(self, params: Params) -> Weights:
        q_dim = {"kv_heads": self.kv_heads, "group": self.group, "dim": self.dim}
        merged_axes = {"q_dim": q_dim, "kv_dim": {"kv_heads": self.kv_heads, "dim": self.dim}}
        return Weights(params, merged_axes, self.aliases, self.updates)

    def _whole_sequence(self, p: Weights, ids: Tensor) -> Tensor:
        cos, sin = self.rope.cos_and_sin(_positions(ids))
        return self._blocks(p, ids, [SelfAttention(cos, sin)] * self.layers)

    def _blocks(self, p: Weights, ids: Tensor, attention: list[SelfAttention]) -> Tensor:
        x = embedding(p / self.EMBEDDING, ids, "vocab")
        for layer, attend in enumerate(attention):
            x = self.block(p / self.BLOCKS / layer, x, attend)
        return x

    def _head(self, p: Weights, x: Tensor) -> Tensor:
        return linear(p / self.HEAD, self.norm(p / self.FINAL_NORM, x), "embed")


def _positions(ids: Tensor) -> Tensor:
    return el.arange(ids.sizes["seq"], dtype="int32", names=("seq",))
