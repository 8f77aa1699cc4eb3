"""What every architecture has: the names and shapes of its parameters, and how they are held.

An architecture holds no weights; its methods are pure functions of a flat dict of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from einloom import Tensor
from einloom._formats.config import Settings
from einloom._ops.contraction import Precision
from einloom._records import record
from einloom._storage.block_table import SHORTEST_BLOCK
from einloom.families._family import Family
from einloom.families._layer import EXPERT, Layer, ParamShape
from einloom.models._architecture.dropout import LoraDropout
from einloom.models._architecture.inventory import HEAD_AXES, Inventory
from einloom.models._architecture.lora import LowRank
from einloom.models._architecture.naming import Naming, WeightNames
from einloom.models._architecture.roles import OUTPUT, TOKEN_TABLE, role_of
from einloom.models._architecture.weights import GivenWeights

_INNER_AXES = ("mlp", "conv_dim")


@record
class Architecture:
    RESIZABLE: ClassVar[str] = "vocab"  # the axis whose extent an adapter may change

    family: Family
    inventory: Inventory
    is_multimodal: bool = field(default=False, kw_only=True)  # its checkpoint is, of which this is the text model
    stores_experts_apart: bool = field(default=False, kw_only=True)  # its checkpoint does, and not in stacks
    updates: Mapping[str, LowRank] = field(default_factory=dict, kw_only=True)  # an adapter's, by layer
    weights_per_block: int = field(default=1, kw_only=True)  # of a quantised format, which shards must not cut
    precision: str = field(default="float32", kw_only=True)
    chosen_context: int | None = field(default=None, kw_only=True)  # if it was loaded for less than its own
    dropout: LoraDropout | None = field(default=None, kw_only=True)  # of one training batch, within its trace
    recomputes: bool = field(default=False, kw_only=True)  # each block's activations, in the backward pass

    @property
    def context_length(self) -> int:
        return self.family.context_length

    @property
    def embed(self) -> int:
        return self.inventory.width

    @cached_property
    def blocks(self) -> int:
        return 1 + max((layer.block or 0 for layer in self.inventory.layers), default=0)

    def matrices(self) -> list[Layer]:
        """Those that may be quantised and sharded, in the order in which they run."""
        return [layer for layer in self.inventory.layers if not layer.is_exact]

    def adaptable_layers(self) -> list[Layer]:
        return sorted(self.inventory.layers, key=lambda layer: layer.is_exact)

    def param_shapes(self) -> Iterator[ParamShape]:
        yield from self.inventory.shapes()
        for update in self.updates.values():
            yield from update.shapes().items()

    @cached_property
    def names(self) -> WeightNames:
        return WeightNames(self.family, self._text_modules)

    @property
    def namings(self) -> list[Naming]:
        return self.names.namings

    @cached_property
    def aliases(self) -> dict[str, str]:
        """From the name of a tied weight to the parameter that holds it."""
        return {layer.weight: f"{layer.tied_to}.weight" for layer in self.inventory.layers if layer.tied_to}

    def untied(self) -> Self:
        return self._with_layers([replace(layer, tied_to=None) for layer in self.inventory.layers if layer.tied_to])

    @property
    def resizable_weights(self) -> tuple[str, ...]:
        """The matrices with a row for each token or label, which an adapter may bring in another size."""
        return tuple(layer.weight for layer in self._resizable_layers)

    @property
    def resizable_rows(self) -> int:
        return next(({**layer.inputs, **layer.outputs}[self.RESIZABLE] for layer in self._resizable_layers), 0)

    def resized(self, rows: int) -> Self:
        def resize(axes: Mapping[str, int]) -> dict[str, int]:
            return {name: rows if name == self.RESIZABLE else extent for name, extent in axes.items()}

        layers = self._resizable_layers
        return self._with_layers([replace(x, inputs=resize(x.inputs), outputs=resize(x.outputs)) for x in layers])

    def size_settings(self, config: Settings) -> dict[str, Any]:
        """What a config must say once the model has been resized."""
        own = {"vocab_size": self.resizable_rows}
        return {"text_config": {**config.section("text_config").values, **own}} if self.is_multimodal else own

    @property
    def split_axes(self) -> dict[str, int]:
        """The axes that shards divide, and in steps of how many elements: a KV head stays with all its query heads."""
        steps = dict.fromkeys((*HEAD_AXES, *_INNER_AXES, "vocab", EXPERT), 1) | self.inventory.head_steps
        for layer in self.matrices():
            for axis, extent in layer.inputs.items():
                if axis in steps and not layer.is_embedding:
                    steps[axis] = math.lcm(steps[axis], self._block_along(extent))
        return steps

    @property
    def rounds_products(self) -> bool:
        """Quantised weights have products of their own, in 8 bits."""
        return self.precision == "bfloat16" and self.weights_per_block == 1

    @property
    def _text_modules(self) -> tuple[str, ...] | None:
        modules = dict.fromkeys(name.split(".")[1] for name in self.inventory.parts if name.startswith("model."))
        return tuple(modules) if self.is_multimodal else None

    def _weights(self, params: Mapping[str, Tensor], adapters: Tensor | None = None) -> GivenWeights:
        precision: Precision = "bfloat16" if self.rounds_products else None
        return GivenWeights(params, self.aliases, self.updates, precision, adapters, self.dropout)

    def _block_along(self, extent: int) -> int:
        """Rows that the longest blocks do not fit have the shortest."""
        return SHORTEST_BLOCK if extent % self.weights_per_block else self.weights_per_block

    @cached_property
    def _resizable_layers(self) -> list[Layer]:
        outer = (layer for layer in self.inventory.layers if not layer.in_block)
        ends = (layer for layer in outer if role_of(layer) in (TOKEN_TABLE, OUTPUT))
        return [layer for layer in ends if self.RESIZABLE in {*layer.inputs, *layer.outputs}]

    def _with_layers(self, changed: list[Layer]) -> Self:
        is_same = all(self.inventory.parts[layer.weight] == layer for layer in changed)
        return self if is_same else replace(self, inventory=self.inventory.with_layers(changed))
