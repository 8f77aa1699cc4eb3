"""Sampling answers from the weights as they now are, through the engine."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from einloom._engine.options import Options
from einloom._engine.requests import Generation
from einloom._training.data.examples import Example
from einloom._training.data.labelled import IGNORED
from einloom._training.data.tasks import Task
from einloom._training.settings import RunSettings
from einloom.models._language_model import LanguageModel


class WantedSample(NamedTuple):
    task: Task
    seed: int  # its group's
    number: int  # in its group


class Rollout(NamedTuple):
    text: str
    example: Example  # the prompt and the answer, with the token that stopped it
    logprobs: NDArray[np.float32]  # the sampler's, of the answer's tokens
    was_cut: bool


def wanted_samples(tasks: Sequence[Task], settings: RunSettings, step: int | None) -> list[WantedSample]:
    """Held-out prompts get the same keys every time, so that their rewards can be compared."""
    wanted = []
    for place, task in enumerate(tasks):
        digest = hashlib.sha256(repr((settings.seed, step, place, task.prompt.ids)).encode()).digest()
        wanted += [WantedSample(task, int.from_bytes(digest[:7]), number) for number in range(settings.group)]
    return wanted


def roll_out(model: LanguageModel, wanted: Sequence[WantedSample], settings: RunSettings) -> list[Rollout]:
    """The engine computes a group's prompt once. An answer depends only on its key, and not on the others."""
    generator = model._generator

    def request_for(sample: WantedSample) -> Generation:
        options = Options(settings.max_tokens, settings.temperature, seed=sample.seed, logprobs=0)
        return generator.begin_encoded(sample.task.prompt, options, sample.number)

    rollouts = {}
    with closing(generator.as_they_end(map(request_for, wanted))) as ended:
        for number, request in ended:
            request.raise_failure()
            rollouts[number] = _rollout(request)
    return [rollouts[number] for number in range(len(wanted))]


def _rollout(request: Generation) -> Rollout:
    completion, ids = request.answer.completion(), np.array(request.tokens, np.int32)
    labels = ids.copy()
    labels[: len(request.answer.prompt_ids)] = IGNORED
    logprobs = np.array([score.logprob for score in request.scores], np.float32)
    return Rollout(completion.text, Example(ids, labels), logprobs, completion.finish_reason == "length")
