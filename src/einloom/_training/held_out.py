"""Scoring weights on data that they are not trained on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from einloom._distributed.replicas import Replicas
from einloom._training.objective import Objective, Occasion
from einloom._training.step import Scorer
from einloom._training.tally import Tally


def held_out_figures(
    objective: Objective[Any, Any],
    scorer: Scorer,
    replicas: Replicas,
    examples: Sequence[Any],
    advance: Callable[[int], None] = lambda done: None,
) -> dict[str, float]:
    """As if all the examples were one step's, of which only so many are held at once."""
    size, tally, divisor = objective.settings.examples_per_step, Tally(), 0.0
    means: defaultdict[str, float] = defaultdict(float)
    for start in range(0, len(examples), size):
        some = [examples[number] for number in range(start, min(start + size, len(examples)))]
        work = objective.work(some, Occasion(None, scorer, replicas))
        tally.add(scorer.tally(work.batches))
        divisor += work.divisor
        for name, value in work.figures.items():
            means[name] += value * len(some) / len(examples)
        advance(start + len(some))
    return tally.figures(divisor) | means
