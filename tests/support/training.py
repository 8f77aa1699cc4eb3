"""Runs of fine-tuning, and what can be read from them."""

import json

import numpy as np
import pytest

import einloom as el
from einloom._distributed.replicas import replicas_for
from einloom._training.data.examples import Example
from einloom._training.decoders.sft import Imitation
from einloom._training.objective import Occasion
from einloom._training.run_folder import RunFolder
from einloom._training.settings import RunSettings
from einloom._training.step import Trainer


def log(out):
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


def logged(out, key="loss"):
    return [entry[key] for entry in log(out)]


def contents(out):
    return {str(p.relative_to(out)): p.read_bytes() for p in out.rglob("*") if p.is_file() and p.suffix != ".png"}


def assert_trained_alike(out, other):
    """Up to rounding. Adam magnifies that where a gradient is nearly zero, so weights are compared as a whole."""
    assert contents(out).keys() == contents(other).keys()
    for entry, wanted in zip(log(out), log(other), strict=True):
        assert entry == pytest.approx(wanted, rel=1e-4, abs=1e-5)
    trained, wanted = (RunFolder(folder).saved().trained for folder in (out, other))
    for name, weight in wanted.items():
        assert np.linalg.norm(trained[name] - weight) <= 1e-3 * np.linalg.norm(weight), name


def examples_of(ids, labels=None):
    rows = zip(ids, ids if labels is None else labels)
    return [Example(np.array(row, np.int32), np.array(own, np.int32)) for row, own in rows]


class Steps:
    """A trainer at a constant rate, on examples that the test chooses. By default it descends the plain gradient."""

    def __init__(self, model, lr=1.0, method=Imitation, optimizer=None, **settings):
        self.objective, replicas = method(model, RunSettings(**settings)), replicas_for(1)
        self.trainer = Trainer(self.objective, replicas, optimizer or el.optim.sgd(lr), lambda _: lr)
        self.occasion = Occasion(0, self.trainer, replicas)

    def take(self, examples):
        return self.trainer.step(self.objective.work(examples, self.occasion))

    def descent(self):
        """How far each weight has gone down. After one step at a rate of 1, that is its gradient."""
        start = self.objective.model._params
        return {name: (start[name] - weight).numpy() for name, weight in self.trainer.trained.items()}
