"""The architecture of a model that looks at images."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import einloom as el
from einloom import Tensor
from einloom._formats.config import Settings
from einloom._records import record
from einloom.families._family import ImageFamily
from einloom.families._module import Module
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.inventory import MakeSample, require_axes, take_inventory
from einloom.models._architecture.mixers import WholeSequences
from einloom.models._architecture.naming import Naming
from einloom.models._labels import numbered_labels


@record
class ImageArchitecture(Architecture):
    RESIZABLE = "label"

    family: ImageFamily

    @classmethod
    def of(cls, family: ImageFamily) -> ImageArchitecture:
        def run(p: Module, placeholder: MakeSample) -> Tensor:
            name, states = type(family).__name__, family.hidden_states(p, placeholder("float32", one_image(family)))
            require_axes(f"{name}.hidden_states", states, "batch", "seq", "embed")
            if family.labels:
                require_axes(f"{name}.head", family.head(p, states), "batch", "label")
            return states

        return cls(family, take_inventory(run))

    @property
    def classes(self) -> int:
        """0 without a classifier."""
        return self.resizable_rows

    @property
    def resizable_weights(self) -> tuple[str, ...]:
        """Also those of a classifier that only an adapter would bring."""
        return tuple(layer.weight for layer in (self if self.classes else self.resized(1))._resizable_layers)

    def resized(self, rows: int) -> Self:
        if self.classes:
            return super().resized(rows)
        family = copy.copy(self.family)
        family.labels = rows
        return replace(self, family=family, inventory=ImageArchitecture.of(family).inventory)

    def hidden_states(self, params: Mapping[str, Tensor], pixels: Tensor) -> Tensor:
        return self.family.hidden_states(self._module(params), pixels)

    def logits(self, params: Mapping[str, Tensor], pixels: Tensor) -> Tensor:
        p = self._module(params)
        return self.family.head(p, self.family.hidden_states(p, pixels))

    @property
    def namings(self) -> list[Naming]:
        usual = super().namings
        return [*usual, *(replace(naming, root=self.family.root) for naming in usual)]

    def size_settings(self, config: Settings) -> dict[str, Any]:
        own_class = next(iter(config.texts("architectures")), "ViTModel")
        return numbered_labels(own_class, "ForImageClassification", self.classes)

    def _module(self, params: Mapping[str, Tensor]) -> Module:
        positions = el.arange(self.context_length, dtype="int32", names=("seq",))
        return Module(self._weights(params), WholeSequences(positions, self.precision, self.context_length, False))


def one_image(family: ImageFamily) -> dict[str, int]:
    height, width = family.image_size
    return {"batch": 1, "channel": family.channels, "height": height, "width": width}
