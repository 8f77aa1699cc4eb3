"""Supervised fine-tuning: the mean loss of the tokens that are to be learnt."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einloom._distributed.replicas import replicas_for
from einloom._engine.stepper import Params
from einloom._training.data.examples import Example
from einloom._training.decoders.base import DecoderObjective
from einloom._training.decoders.packing import TokenPack, in_packs, target_count
from einloom._training.held_out import held_out_figures
from einloom._training.objective import Loss, Occasion, StepWork
from einloom._training.settings import RunSettings
from einloom._training.sharing import own_share
from einloom._training.step import Scorer
from einloom.models._language_model import LanguageModel


class Imitation(DecoderObjective[Example]):
    def work(self, examples: Sequence[Example], occasion: Occasion) -> StepWork:
        own = own_share(examples, lambda example: len(example.ids), occasion.replicas)
        packs = in_packs(own, lambda example: [example], self.settings.batch_size, self.model._architecture)
        return StepWork([self._packed(pack, occasion.step) for pack in packs], sum(map(target_count, examples)))

    def loss(self, params: Params, batch: TokenPack) -> Loss:
        (logprobs,) = self._logprobs(params, batch)
        return Loss(-logprobs.sum())


def mean_loss(
    model: LanguageModel, examples: Sequence[Example], batch_size: int, advance: Callable[[int], None]
) -> float:
    """Of the model as it is."""
    objective = Imitation(model, RunSettings(full=model._adapter is None, batch_size=batch_size))
    replicas = replicas_for(model._processes.count)
    scorer = Scorer(objective, replicas, model._running_params, {})
    return held_out_figures(objective, scorer, replicas, examples, advance)["loss"]
