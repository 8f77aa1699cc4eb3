"""What stands behind a `Module`. A family's code runs once to list its weights and its state, and then for real."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from einloom import Tensor
from einloom.families._axes import WeightParts, WeightView
from einloom.families._layer import Layer
from einloom.families._rope import RotaryPositions


class WeightSource(Protocol):
    """A layer's `inputs` and `outputs` are views of those of its axes. There is a result for each part."""

    def weight(self, name: str, sizes: dict[str, int], parts: WeightParts) -> list[Tensor]: ...

    def linear(self, layer: Layer, x: Tensor, inputs: WeightView, outputs: WeightParts) -> list[Tensor]: ...

    def embedding(self, layer: Layer, ids: Tensor, outputs: WeightView) -> Tensor: ...

    def experts(
        self, layer: Layer, x: Tensor, chosen: Tensor, inputs: WeightView, outputs: WeightParts
    ) -> list[Tensor]: ...


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    bias: Tensor | None


class TokenMixer(Protocol):
    """All that passes from one token to another."""

    @property
    def positions(self) -> Tensor: ...

    @property
    def token_types(self) -> Tensor | None: ...

    def rotate(self, x: Tensor, rope: RotaryPositions, interleaved: bool) -> Tensor: ...

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor: ...

    def short_conv(self, x: Tensor, weight: Tensor) -> Tensor: ...

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor: ...
