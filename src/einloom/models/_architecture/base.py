"""What every family of transformers has: a stack of blocks, and the names and shapes of its parameters.

An architecture holds no weights; its methods are pure functions of a flat dict of them.
Axes: batch, seq (queries), key (keys), embed, kv_heads, group (query heads per KV head), dim, mlp, vocab.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from einloom import Tensor
from einloom._formats.config import Settings
from einloom._storage.block_table import SHORTEST_BLOCK
from einloom.models._architecture.layers import Weights
from einloom.models._architecture.lora import Layer, LowRank, ParamShape
from einloom.models._architecture.naming import Naming, Renamings

HEAD_AXES = ("kv_heads", "group", "dim")

_OLD_ENDINGS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


@dataclass(frozen=True)
class Architecture(ABC):
    ROOT: ClassVar[str]  # starts the names in a checkpoint that has a head, and not in one without
    BLOCKS: ClassVar[str]
    LEFTOVERS: ClassVar[tuple[str, ...]] = ()  # ends of the names of buffers that follow from the config
    OTHER_HEADS: ClassVar[tuple[str, ...]] = ()  # starts of the names of weights that are saved again, but never run
    RESIZED_HEADS: ClassVar[tuple[str, ...]] = ()  # of those, the ones that no longer fit a resized model
    RENAMINGS: ClassVar[Renamings] = ()  # from a checkpoint's names to those of the modules in Transformers 5

    embed: int
    layers: int
    kv_heads: int
    group: int
    dim: int
    mlp: int
    norm_eps: float
    context_length: int
    updates: Mapping[str, LowRank] = field(default_factory=dict, kw_only=True)  # an adapter's, by layer
    weights_per_block: int = field(default=1, kw_only=True)  # of a quantised format, which shards must not cut
    precision: str = field(default="float32", kw_only=True)

    @abstractmethod
    def block_linears(self) -> Iterator[Layer]: ...

    @abstractmethod
    def block_norms(self) -> Iterator[ParamShape]: ...

    @abstractmethod
    def outer_layers(self) -> tuple[list[Layer], list[Layer]]:
        """The matrices before the blocks, and those after them."""

    @abstractmethod
    def outer_shapes(self) -> Iterator[ParamShape]:
        """The parameters outside the blocks that belong to none of the `matrices`."""

    def plain_layers(self) -> list[Layer]:
        """Those among the `outer_shapes` that an adapter can update. They are never quantised or sharded."""
        return []

    @property
    def namings(self) -> list[Naming]:
        """The ways in which an adapter may name the modules. Adapters are written in the first."""
        return [Naming(self.RENAMINGS), Naming()] if self.RENAMINGS else [Naming()]

    @property
    def resizable_weights(self) -> tuple[str, ...]:
        """The matrices with a row for each token or label, which an adapter may bring in another size."""
        return ()

    @property
    def resizable_rows(self) -> int:
        return 0

    def resized(self, rows: int) -> Architecture:
        return self

    def size_settings(self) -> dict[str, Any]:
        """What a config must say once the model has been resized."""
        return {"vocab_size": self.resizable_rows}

    @property
    def aliases(self) -> dict[str, str]:
        """From the name of a tied weight to the parameter that holds it."""
        return {}

    def untied(self) -> Architecture:
        return self

    @property
    def q_dim(self) -> dict[str, int]:
        return {"q_dim": self.kv_heads * self.group * self.dim}

    @property
    def kv_dim(self) -> dict[str, int]:
        return {"kv_dim": self.kv_heads * self.dim}

    @property
    def merged_axes(self) -> dict[str, dict[str, int]]:
        return {
            "q_dim": {"kv_heads": self.kv_heads, "group": self.group, "dim": self.dim},
            "kv_dim": {"kv_heads": self.kv_heads, "dim": self.dim},
        }

    @property
    def split_axes(self) -> dict[str, int]:
        """The axes that shards divide, and in steps of how many elements: a KV head stays with all its query heads."""
        steps = {name: math.prod(parts.values()) // self.kv_heads for name, parts in self.merged_axes.items()}
        steps["q_dim"] = math.lcm(steps["q_dim"], self._block_along(self.q_dim["q_dim"]))
        return {"kv_heads": 1, "mlp": self._block_along(self.mlp), "vocab": 1, **steps}

    def _block_along(self, extent: int) -> int:
        """Rows that the longest blocks do not fit have the shortest."""
        return SHORTEST_BLOCK if extent % self.weights_per_block else self.weights_per_block

    def matrices(self) -> Iterator[Layer]:
        """In the order in which they run."""
        before, after = self.outer_layers()
        yield from before
        for number in range(self.layers):
            for layer in self.block_linears():
                yield replace(layer, name=f"{self.BLOCKS}.{number}.{layer.name}", role=f"blk.{number}.{layer.role}")
        yield from after

    def adaptable_layers(self) -> list[Layer]:
        return [*self.matrices(), *self.plain_layers()]

    def param_shapes(self) -> Iterator[ParamShape]:
        before, after = self.outer_layers()
        for layer in before:
            yield from layer.shapes()
        in_block = [*self.block_norms(), *(shape for layer in self.block_linears() for shape in layer.shapes())]
        for number in range(self.layers):
            yield from ((f"{self.BLOCKS}.{number}.{name}", axes) for name, axes in in_block)
        yield from self.outer_shapes()
        for layer in after:
            yield from (shape for shape in layer.shapes() if shape[0] not in self.aliases)
        for update in self.updates.values():
            yield from update.shapes().items()

    def spellings(self, name: str) -> list[str]:
        """The names that a parameter may be stored under, the usual one first."""
        names = [name, name.removeprefix(self.ROOT) if name.startswith(self.ROOT) else self.ROOT + name]
        return names + [
            n.removesuffix(new) + old for new, old in _OLD_ENDINGS.items() for n in names if n.endswith(new)
        ]

    def is_other_head(self, name: str) -> bool:
        return name.removeprefix(self.ROOT).startswith(self.OTHER_HEADS)

    def weights(self, params: Mapping[str, Tensor]) -> Weights:
        return Weights(params, self.merged_axes, self.aliases, self.updates, self.rounds_products)

    @property
    def rounds_products(self) -> bool:
        """Quantised weights have products of their own, in 8 bits."""
        return self.precision == "bfloat16" and self.weights_per_block == 1

    def layer_norms(self, *names: str) -> Iterator[ParamShape]:
        return ((f"{name}.{part}", {"embed": self.embed}) for name in names for part in ("weight", "bias"))


def read_equal_heads(config: Settings, embed_key: str, heads_key: str) -> dict[str, Any]:
    """The sizes of attention whose heads divide the hidden size, each with keys and values of its own."""
    embed, heads = config.size(embed_key), config.size(heads_key)
    if embed % heads:
        config.invalid(embed_key, f"a multiple of {heads_key} ({heads})")
    config.allow_only("head_dim", embed // heads)
    return {"embed": embed, "kv_heads": heads, "group": 1, "dim": embed // heads}
