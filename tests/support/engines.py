"""Looking into a model's engine."""

from dataclasses import replace
from typing import NamedTuple

from numpy.testing import assert_array_equal

from einloom._engine.runner import StepRunner
from einloom._engine.scheduler import StepLimits


class Ran(NamedTuple):
    """One step."""

    tokens: list[int]  # of each sequence
    rows: int
    runner: StepRunner


def record_steps(monkeypatch):
    seen, run = [], StepRunner.run

    def recording(self, chunks, *rest):
        seen.append(Ran([len(chunk.ids) for chunk in chunks], sum(chunk.rows for chunk in chunks), self))
        return run(self, chunks, *rest)

    monkeypatch.setattr(StepRunner, "run", recording)
    return seen


def fresh(model, **limits):
    """The same model with an empty cache of its own, and perhaps other limits on a step."""
    other = model._with_params(model._params)
    engine = other._generator.engine
    engine._settings = replace(engine._settings, limits=StepLimits(**limits))
    return other


def held_pages(model):
    """And slots, once the engine has heard of every departure."""
    model.generate([5], 1)
    return sum(pool.held for pool in model._generator.engine._scheduler.cache.pools.values())


def page_tensors(model):
    return model._generator.engine._runner._memory.layers


def assert_same_answer(got, wanted):
    assert got == wanted and got.top_logprobs == wanted.top_logprobs
    assert_array_equal(got.logprobs, wanted.logprobs)
