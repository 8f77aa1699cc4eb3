"""Group relative policy optimisation (Shao et al., 2024), with each token weighted alike, as in DAPO.

Each step samples afresh and updates once. So the policy is the sampler's, and there is no ratio to clip.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._engine.stepper import Params
from einloom._training.data.tasks import Task
from einloom._training.decoders.base import DecoderObjective
from einloom._training.decoders.packing import TARGET, TokenPack, in_packs
from einloom._training.decoders.rewards import Reward, RewardError, reward_for
from einloom._training.decoders.rollouts import Rollout, WantedSample, roll_out, wanted_samples
from einloom._training.objective import Loss, Occasion, StepWork
from einloom._training.settings import RunSettings
from einloom._training.sharing import own_share
from einloom.models._language_model import LanguageModel

_STEADYING = 1e-4  # added to a group's spread, as in TRL


class _Judged(NamedTuple):
    rollout: Rollout
    advantage: float


class _Answers(NamedTuple):
    pack: TokenPack
    advantages: Tensor  # [target]
    sampled_logprobs: Tensor  # [target]


class RewardLearning(DecoderObjective[Task]):
    def __init__(self, model: LanguageModel, settings: RunSettings, reward: Reward) -> None:
        super().__init__(model, settings)
        self._reward = reward

    def badness(self, figures: dict[str, float]) -> float:
        """The loss only compares the answers of a group, and so says nothing of how good they are."""
        return -figures["reward"]

    def work(self, examples: Sequence[Task], occasion: Occasion) -> StepWork:
        rollouts, rewards = self._sampled(wanted_samples(examples, self.settings, occasion.step), occasion)
        return self.work_on(rollouts, rewards, occasion)

    def work_on(self, rollouts: Sequence[Rollout], rewards: Sequence[float], occasion: Occasion) -> StepWork:
        """For the answers of all groups, one group after another."""
        tokens = sum(len(rollout.logprobs) for rollout in rollouts)
        figures = {
            "reward": sum(reward / len(rewards) for reward in rewards),
            "length": tokens / len(rollouts),
            "cut": sum(rollout.was_cut for rollout in rollouts) / len(rollouts),
        }
        if occasion.step is None:
            return StepWork([], tokens, figures)
        judged = list(map(_Judged, rollouts, advantages_of(rewards, self.settings.group)))
        if not self.settings.beta:
            # An answer without an advantage has no gradient. One always runs, so that there is a mismatch to log.
            judged = [each for each in judged if each.advantage] or judged[:1]
        own = own_share(judged, lambda each: len(each.rollout.example.ids), occasion.replicas)
        batch_size = self.settings.batch_size * self.settings.group
        packs = in_packs(own, lambda each: [each.rollout.example], batch_size, self.model._architecture)
        return StepWork([self._batch(pack) for pack in packs], tokens, figures)

    def loss(self, params: Params, batch: _Answers) -> Loss:
        temperature, beta = self.settings.temperature, self.settings.beta
        # The engine's logprobs are the model's own, from before the temperature.
        at_temperatures = self._logprobs(params, batch.pack, list(dict.fromkeys([temperature, 1.0])))
        logprobs, untempered = at_temperatures[0], at_temperatures[-1]
        peaks = {"mismatch": abs(untempered - batch.sampled_logprobs).max()}
        ratios = el.exp(logprobs - el.stop_gradient(logprobs))  # 1, with the slope of the logprob
        if not beta:
            return Loss(-(ratios * batch.advantages).sum(), {}, peaks)
        gaps = self._reference_logprobs(params, batch.pack, temperature) - logprobs
        divergences = el.expm1(gaps) - gaps
        return Loss((ratios * (beta * divergences - batch.advantages)).sum(), {"kl": divergences.sum()}, peaks)

    def _sampled(self, wanted: Sequence[WantedSample], occasion: Occasion) -> tuple[list[Rollout], list[float]]:
        """Each replica samples and rewards a stretch of them, and all get all."""
        replicas = occasion.replicas
        start, stop = (len(wanted) * index // replicas.count for index in (replicas.index, replicas.index + 1))
        own = wanted[start:stop]
        # A model with other weights has an engine of its own, whose cache is freed before the backward pass.
        rollouts = roll_out(self.tuned(occasion.weights.params), own, self.settings)
        rewards, failure = [], None
        if self.model._processes.leads:  # its other shards would only repeat the calls, perhaps with other results
            try:
                rewards = [reward_for(self._reward, x.text, sample.task) for x, sample in zip(rollouts, own)]
            except RewardError as error:
                failure = error
        shares = replicas.exchange("shares its samples", (rollouts, rewards, failure and str(failure)))
        all_rollouts, all_rewards = [], []
        for its_rollouts, its_rewards, message in shares:
            if message:
                raise failure or RewardError(message)
            all_rollouts += its_rollouts
            all_rewards += its_rewards
        return all_rollouts, all_rewards

    def _batch(self, judged: Sequence[_Judged]) -> _Answers:
        rollouts = [each.rollout for each in judged]
        advantages = np.repeat([each.advantage for each in judged], [len(each.logprobs) for each in rollouts])
        sampled = np.concatenate([each.logprobs for each in rollouts])
        by_target = (el.tensor(numbers, names=(TARGET,), dtype="float32") for numbers in (advantages, sampled))
        return _Answers(self._packed([each.example for each in rollouts], None), *by_target)


def advantages_of(rewards: Sequence[float], group: int) -> list[float]:
    """How far each reward is above its group's mean, in standard deviations."""
    groups: NDArray[np.float64] = np.array(rewards, np.float64).reshape(-1, group)
    scales = np.maximum(abs(groups).max(1, keepdims=True), 1)  # so that no square overflows
    shifted = groups / scales - groups[:, :1] / scales  # exactly zero if they are all alike
    centred = shifted - shifted.mean(1, keepdims=True)
    advantages = centred / (shifted.std(1, ddof=1, keepdims=True) + _STEADYING / scales)
    return [float(advantage) for advantage in advantages.ravel()]
