"""The architecture of a language model: over whole sequences, and as a step of the engine."""

from __future__ import annotations

from dataclasses import replace

import einloom as el
from einloom import Tensor, nn
from einloom._engine.layer_state import DeclaredState, HeldState, PagedState, StepBatch
from einloom._engine.stepper import Params
from einloom._records import record
from einloom.families._family import DecoderFamily
from einloom.families._module import Module
from einloom.models._architecture.inventory import MakeSample, require_axes, take_inventory
from einloom.models._architecture.mixers import CachedStep
from einloom.models._architecture.shared_tokens import SharedTokens, SharingMixer
from einloom.models._architecture.text import TextArchitecture, positions_of, sample_states


@record
class Decoder(TextArchitecture):
    family: DecoderFamily

    @classmethod
    def of(cls, family: DecoderFamily) -> Decoder:
        def run(p: Module, placeholder: MakeSample) -> Tensor:
            states = sample_states(family, p, placeholder)
            require_axes(f"{type(family).__name__}.head", family.head(p, states), "seq", "vocab")
            return states

        is_built_in = type(family).__module__.startswith("einloom.")  # the tests check those, and it takes time
        return cls(family, take_inventory(run, is_cached=True, checks_mixing=not is_built_in))

    def logits(self, params: Params, ids: Tensor) -> Tensor:
        p = self._whole(params, positions_of(ids))
        return self.family.head(p, self.family.hidden_states(p, ids)).transpose(*ids.sizes, "vocab")

    def loss(self, params: Params, ids: Tensor, labels: Tensor) -> Tensor:
        p = self._whole(params, positions_of(ids))
        # Slicing before the head leaves its contraction next to the loss, and the compiler fuses that pair.
        x = self.family.hidden_states(p, ids)[{"seq": slice(None, -1)}]
        return nn.cross_entropy(self.family.head(p, x), labels[{"seq": slice(1, None)}], axis="vocab")

    def shared_states(self, params: Params, tokens: SharedTokens, rows: Tensor) -> Tensor:
        """The hidden states of the tokens `rows`."""
        return self._states(params, tokens.ids, lambda: SharingMixer(tokens, self._mixer(tokens.positions)), rows)

    def step(self, params: Params, state: list[HeldState], batch: StepBatch) -> tuple[Tensor, list[HeldState]]:
        mixer = CachedStep(batch, state, self.precision, self._context)
        x = self.family.hidden_states(Module(self._weights(params, batch.adapters), mixer), batch.ids)
        x, adapters = (el.take(each, batch.rows, axis="seq") for each in (x, batch.adapters))
        logits = self.family.head(Module(self._weights(params, adapters), mixer), x)
        return logits.transpose("row", "vocab"), mixer.state_after()

    def stackable_factors(self, params: Params) -> Params:
        """The adapter's, as `step` reads them once the engine has stacked them."""
        factors: Params = {}
        for update in self.updates.values():
            is_rounded = self.rounds_products and not (update.layer.is_embedding or update.layer.is_exact)
            factors |= update.stackable(params, "bfloat16" if is_rounded else "float32")
        return factors

    @property
    def layer_states(self) -> tuple[DeclaredState, ...]:
        dtype = "float16" if self.precision == "float32" and self.weights_per_block > 1 else self.precision
        states = self.inventory.states
        return tuple(replace(state, dtype=dtype) if isinstance(state, PagedState) else state for state in states)
