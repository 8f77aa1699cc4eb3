"""What the methods for language models share: the logprobs of a pack's targets, now and as they were at the start."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import einloom as el
from einloom import Tensor, nn
from einloom._engine.stepper import Params
from einloom._training.data.examples import Example
from einloom._training.decoders.packing import TARGET, TokenPack, pack_bounds, packed
from einloom._training.modes import in_training
from einloom._training.objective import Objective
from einloom._training.settings import RunSettings
from einloom._training.trainable import trainable
from einloom.models._architecture.decoder import Decoder
from einloom.models._language_model import LanguageModel

E = TypeVar("E")

_AT_THE_START = "reference/"  # before the name of a trained weight, among the frozen ones


class DecoderObjective(Objective[LanguageModel, E]):
    def __init__(self, model: LanguageModel, settings: RunSettings) -> None:
        super().__init__(trainable(model, settings), settings)
        # A new adapter adds nothing, so the reference does without it.
        self._reference = self.model if settings.full or model._adapter else model

    @property
    def bounds(self) -> dict[str, int]:
        return pack_bounds(self.model._architecture.context_length)

    def frozen(self) -> Params:
        """The reference shares all weights that are not trained, and has the others as they were loaded."""
        if not self.settings.beta:
            return super().frozen()
        start = self._reference._running_params
        return super().frozen() | {_AT_THE_START + name: start[name] for name in start if name in self.trained_names}

    def _packed(self, examples: Sequence[Example], step: int | None) -> TokenPack:
        return packed(examples, self.model._architecture, self.settings, step)

    def _logprobs(self, params: Params, pack: TokenPack, temperatures: Sequence[float] = (1,)) -> list[Tensor]:
        decoder = in_training(self.model._architecture, self.settings, pack.keys)
        return target_logprobs(decoder, params, pack, temperatures)

    def _reference_logprobs(self, params: Params, pack: TokenPack, temperature: float = 1) -> Tensor:
        reference = self._reference
        start = {name: params.get(_AT_THE_START + name, params[name]) for name in reference._params}
        return target_logprobs(reference._architecture, start, pack, [temperature])[0]


def target_logprobs(decoder: Decoder, params: Params, pack: TokenPack, temperatures: Sequence[float]) -> list[Tensor]:
    """Along "target", at each of the temperatures."""
    states = decoder.shared_states(params, pack.tokens, pack.rows).rename(**{TARGET: "seq"})
    if dropout := decoder.dropout:
        keys = el.take(dropout.keys, pack.rows, axis="seq").rename(**{TARGET: "seq"})
        decoder = replace(decoder, dropout=replace(dropout, keys=keys))

    def at(temperature: float) -> Tensor:
        # Logits of its own, since the compiler keeps them out of memory only where they have one use.
        logits = decoder.head_logits(params, states).rename(seq=TARGET)
        scaled = logits if temperature == 1 else logits / temperature
        return -nn.cross_entropy(scaled, pack.targets, axis="vocab", reduction="none")

    return [at(temperature) for temperature in temperatures]
