"""What the architectures that read tokens share: their hidden states over whole texts."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import einloom as el
from einloom import Tensor
from einloom._engine.layer_state import RecurrentState
from einloom._errors import ShapeError
from einloom._records import record
from einloom._transforms.early_rows import take_early
from einloom.families._family import DecoderFamily, EncoderFamily
from einloom.families._module import Module
from einloom.families._services import TokenMixer
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.inventory import MakeSample, require_axes
from einloom.models._architecture.mixers import WholeSequences
from einloom.models._architecture.recomputing import recomputed_by_block


@record
class TextArchitecture(Architecture):
    family: DecoderFamily | EncoderFamily

    def __post_init__(self) -> None:
        if not self.vocab:
            name = type(self.family).__name__
            raise ShapeError(f'{name} must look its tokens up with p.embedding, from "vocab" to "embed"')

    @property
    def vocab(self) -> int:
        return self.resizable_rows

    @property
    def packs_texts(self) -> bool:
        """Whether `packed_states` can keep several texts apart."""
        return not any(isinstance(state, RecurrentState) for state in self.inventory.states)

    def hidden_states(self, params: Mapping[str, Tensor], ids: Tensor, mask: Tensor | None = None) -> Tensor:
        p = self._whole(params, positions_of(ids), mask=None if mask is None else mask.rename(seq="key"))
        return self.family.hidden_states(p, ids)

    def packed_states(
        self,
        params: Mapping[str, Tensor],
        ids: Tensor,
        positions: Tensor,
        texts: Tensor,
        token_types: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """For texts laid end to end along `seq`. A token attends to those with the same number in `texts`.

        With `rows`, only the states of those tokens are given.
        """
        segments = texts if self.packs_texts else None
        return self._states(params, ids, lambda: self._mixer(positions, None, segments, token_types), rows)

    def head_logits(self, params: Mapping[str, Tensor], pooled: Tensor) -> Tensor:
        """From a state for each text, along "seq", to [seq, vocab]."""
        assert isinstance(self.family, DecoderFamily)
        return self.family.head(self._whole(params, positions_of(pooled)), pooled).transpose("seq", "vocab")

    def _states(
        self, params: Mapping[str, Tensor], ids: Tensor, new_mixer: Callable[[], TokenMixer], rows: Tensor | None
    ) -> Tensor:
        def run(params: Mapping[str, Tensor]) -> Tensor:
            p = Module(self._weights(params), new_mixer())
            states = self.family.hidden_states(p, ids).transpose("seq", "embed")
            return states if rows is None else take_early(states, rows, "seq")

        return recomputed_by_block(run, params) if self.recomputes else run(params)

    def _whole(self, params: Mapping[str, Tensor], positions: Tensor, mask: Tensor | None = None) -> Module:
        return Module(self._weights(params), self._mixer(positions, mask))

    def _mixer(
        self,
        positions: Tensor,
        mask: Tensor | None = None,
        segments: Tensor | None = None,
        token_types: Tensor | None = None,
    ) -> WholeSequences:
        causal = self.family.causal
        return WholeSequences(positions, self.precision, self._context, causal, mask, segments, token_types=token_types)

    @property
    def _context(self) -> int:
        return self.chosen_context or self.context_length


def sample_states(family: DecoderFamily | EncoderFamily, p: Module, placeholder: MakeSample) -> Tensor:
    """The hidden states of one made-up token, for an inventory."""
    states = family.hidden_states(p, placeholder("int32", {"seq": 1}))
    return require_axes(f"{type(family).__name__}.hidden_states", states, "seq", "embed")


def positions_of(ids: Tensor) -> Tensor:
    return el.arange(ids.sizes["seq"], dtype="int32", names=("seq",))
