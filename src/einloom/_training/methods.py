"""Which reader and which objective a model, its data and `--method` call for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from einloom._errors import ArgumentError, CheckpointError
from einloom._records import record
from einloom._text.prompts import PromptEncoder
from einloom._training.data.dataset import Dataset
from einloom._training.data.examples import read_dataset
from einloom._training.data.preferences import read_preferences
from einloom._training.data.source import DataSource
from einloom._training.data.tasks import read_tasks
from einloom._training.decoders.dpo import PreferenceLearning
from einloom._training.decoders.grpo import RewardLearning
from einloom._training.decoders.rewards import reward_function
from einloom._training.decoders.sft import Imitation
from einloom._training.encoders.method import encoder_objective, is_for_encoder, read_for_encoder
from einloom._training.objective import Objective
from einloom._training.settings import RunSettings
from einloom.models._language_model import LanguageModel
from einloom.models._model import Model
from einloom.models._whole_texts import WholeTextModel

_READERS: dict[str, Callable[[DataSource, PromptEncoder, int | None], Dataset[Any]]] = {
    "sft": read_dataset,
    "dpo": read_preferences,
    "grpo": read_tasks,
}


@record
class TrainingMethod:
    read: Callable[[DataSource, int | None], Dataset[Any]]  # with the most tokens to keep of a record
    objective: Callable[[RunSettings, Dataset[Any], Dataset[Any] | None], Objective[Any, Any]]  # with the held-out data
    reads_the_clock: bool = False


def method_for(
    model: Model[Any], name: str, source: DataSource, reward: object, now: str | None = None
) -> TrainingMethod:
    """`now` is the time that a chat template is told."""
    if reward is not None and name != "grpo":
        raise ArgumentError(f"--reward is for --method grpo, not {name}")
    if isinstance(model, WholeTextModel) and is_for_encoder(source, model):
        if name != "sft":
            raise ArgumentError(f"--method {name} is for a language model; an encoder learns from labels or pairs")
        return TrainingMethod(
            lambda each, limit: read_for_encoder(each, model, limit), partial(encoder_objective, model)
        )
    if not isinstance(model, LanguageModel):
        raise CheckpointError(f"{model._checkpoint.source} is {model._KIND}, and only models of text can be trained")
    prompts = _prompts_at(model, now)
    judge = None if reward is None else reward_function(reward)

    def objective(settings: RunSettings, *_: object) -> Objective[Any, Any]:
        if name == "sft":
            return Imitation(model, settings)
        if name == "dpo":
            return PreferenceLearning(model, settings)
        assert judge is not None
        return RewardLearning(model, settings, judge)

    reads_the_clock = bool(prompts.chat_template and prompts.chat_template.reads_the_clock)
    return TrainingMethod(lambda source, limit: _READERS[name](source, prompts, limit), objective, reads_the_clock)


def _prompts_at(model: LanguageModel, now: str | None) -> PromptEncoder:
    prompts = model._prompts
    if prompts.chat_template is None:
        return prompts
    return replace(prompts, chat_template=replace(prompts.chat_template, now=now))
