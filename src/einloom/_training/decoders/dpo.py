"""Direct preference optimisation (Rafailov et al., 2023), with the sigmoid loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import einloom as el
from einloom import Tensor, nn
from einloom._engine.stepper import Params
from einloom._training.data.preferences import Preference
from einloom._training.decoders.base import DecoderObjective
from einloom._training.decoders.packing import TARGET, TokenPack, in_packs, target_count
from einloom._training.objective import Loss, Occasion, StepWork, along
from einloom._training.sharing import own_share

_PAIR = "preference"


class _Pairs(NamedTuple):
    pack: TokenPack
    owners: Tensor  # [target]: the number of each token's pair
    signs: Tensor  # [target]: 1 in a chosen answer, and -1 in a rejected one
    numbers: Tensor  # [preference]


class PreferenceLearning(DecoderObjective[Preference]):
    @property
    def bounds(self) -> dict[str, int]:
        return super().bounds | {_PAIR: super().bounds[TARGET]}

    def work(self, examples: Sequence[Preference], occasion: Occasion) -> StepWork:
        own = own_share(examples, lambda pair: len(pair.chosen.ids) + len(pair.rejected.ids), occasion.replicas)
        packs = in_packs(
            own, lambda pair: [pair.chosen, pair.rejected], self.settings.batch_size, self.model._architecture
        )
        return StepWork([self._batch(pairs, occasion.step) for pairs in packs], len(examples))

    def loss(self, params: Params, batch: _Pairs) -> Loss:
        (logprobs,) = self._logprobs(params, batch.pack)
        gains = (logprobs - self._reference_logprobs(params, batch.pack)) * batch.signs
        is_own = batch.owners.expand(**batch.numbers.sizes) == batch.numbers
        margins = self.settings.beta * el.where(is_own, gains, 0).sum(TARGET)
        figures = {"margin": margins.sum(), "accuracy": (margins > 0).astype("float32").sum()}
        return Loss(-nn.log_sigmoid(margins).sum(), figures)

    def _batch(self, pairs: Sequence[Preference], step: int | None) -> _Pairs:
        answers = [answer for pair in pairs for answer in (pair.chosen, pair.rejected)]
        answer_numbers = np.repeat(np.arange(len(answers)), [target_count(answer) for answer in answers])
        owners, is_rejected = np.divmod(answer_numbers, 2)
        signs = el.tensor(np.where(is_rejected, -1, 1), names=(TARGET,), dtype="float32")
        return _Pairs(self._packed(answers, step), along(TARGET, owners), signs, along(_PAIR, np.arange(len(pairs))))
