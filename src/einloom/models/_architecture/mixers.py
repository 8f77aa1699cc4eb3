"""The two ways in which tokens meet: within whole sequences, and through the engine's cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import einloom as el
from einloom import Tensor, nn
from einloom._engine.layer_state import HeldState, LayerPages, StepBatch
from einloom._engine.slots import LayerSlots
from einloom._errors import CheckpointError, TraceError
from einloom.families._rope import RotaryPositions
from einloom.families._services import AttentionOptions

T = TypeVar("T")
S = TypeVar("S", LayerPages, LayerSlots)


class SharedKeys(Generic[T]):
    """Layers that attend to the very same tensors through one window share what is kept for them."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, int, int | None], tuple[T, Tensor, Tensor]] = {}

    def once(self, k: Tensor, v: Tensor, window: int | None, keep: Callable[[], T]) -> T:
        key = id(k), id(v), window
        if key not in self._kept:
            self._kept[key] = keep(), k, v  # holding the tensors keeps their ids from being used again
        return self._kept[key][0]


@dataclass
class _Positioned:
    positions: Tensor
    precision: str
    context: int  # from which LongRoPE's factors follow
    token_types: Tensor | None = field(default=None, kw_only=True)
    _rotations: dict[RotaryPositions, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def rotate(self, x: Tensor, rope: RotaryPositions, interleaved: bool) -> Tensor:
        if rope not in self._rotations:
            self._rotations[rope] = rope.for_context(self.context).cos_and_sin(self.positions)
        return nn.rope(x, *self._rotations[rope], interleaved=interleaved, axis="dim")


@dataclass
class WholeSequences(_Positioned):
    causal: bool
    mask: Tensor | None = None  # over "key": false at padding
    segments: Tensor | None = None  # for texts that are laid end to end, each token's text

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        dtype = q.dtype
        if self.precision != "float32" and dtype != "float64":
            q, k, v = (operand.astype(self.precision) for operand in (q, k, v))
        attended = nn.attention(
            q,
            k.rename(seq="key"),
            v.rename(seq="key"),
            self._mask_with(options.bias),
            self.causal,
            options.scale,
            segments=self.segments,
            window=options.window,
            softcap=options.softcap,
            sinks=options.sinks,
        )
        return attended.astype(dtype)

    def short_conv(self, x: Tensor, weight: Tensor) -> Tensor:
        return nn.short_conv(self._without_padding(x), weight)

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return nn.gated_delta_rule(q, k, v, log_decay, self._without_padding(beta))

    def _mask_with(self, bias: Tensor | None) -> Tensor | None:
        if bias is None or self.mask is None:
            return self.mask if bias is None else bias
        bias = bias.expand(**{name: extent for name, extent in self.mask.sizes.items() if name not in bias.sizes})
        return el.where(self.mask, bias, float("-inf"))

    def _without_padding(self, x: Tensor) -> Tensor:
        if self.segments is not None:
            raise CheckpointError("a model with recurrent layers cannot run texts that are laid end to end")
        return x if self.mask is None else el.where(self.mask.rename(key="seq"), x, 0)


class CachedStep(_Positioned):
    """Each layer takes the next of the states, in the order in which the inventory found them."""

    def __init__(self, batch: StepBatch, state: Sequence[HeldState], precision: str, context: int):
        # This changes nothing, but shows a back end that no position is negative.
        super().__init__(el.maximum(batch.positions.astype("int32"), 0), precision, context)
        self._batch, self._before = batch, state
        self._shared: SharedKeys[LayerPages] = SharedKeys()
        self._after: list[HeldState] = []

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        def write() -> LayerPages:
            self._after.append(pages := self._next(LayerPages).written(k, v, self._batch, options.window))
            return pages

        pages, rounded = self._shared.once(k, v, options.window, write), q.astype(self.precision).astype(q.dtype)
        return pages.attend(rounded, self._batch, options.scale, options.window, options.softcap, options.sinks)

    def short_conv(self, x: Tensor, weight: Tensor) -> Tensor:
        result, slots = self._next(LayerSlots).convolved(x, weight, self._batch.loads, self._batch.saves)
        self._after.append(slots)
        return result

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        batch = self._batch
        result, slots = self._next(LayerSlots).delta_rule(q, k, v, log_decay, beta, batch.loads, batch.saves)
        self._after.append(slots)
        return result

    def state_after(self) -> list[HeldState]:
        if len(self._after) != len(self._before):
            raise other_calls()
        return self._after

    def _next(self, kind: type[S]) -> S:
        number = len(self._after)
        if number < len(self._before) and isinstance(state := self._before[number], kind):
            return state
        raise other_calls()


def other_calls() -> TraceError:
    return TraceError("the family makes other calls than when the model was loaded; they may depend only on its config")
