"""A `ScoreFunction` in vector code, and the ends of the running softmax that every attention kernel keeps.

A row's peak is its largest score so far, and its mass the sum of its weights relative to that.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from einloom._backends.cpu.kernels.code import F32, Val, select, smaller
from einloom._backends.cpu.kernels.functions import FUNCTIONS
from einloom._ops.scoring import ScoreFunction


def shaped(scoring: ScoreFunction, scaled: Val) -> Val:
    """The scores, from products that have been scaled."""
    if scoring.softcap is None:
        return scaled
    scores: Val = FUNCTIONS["tanh"](scaled * (1 / scoring.softcap)) * scoring.softcap
    return scores


def slope(scoring: ScoreFunction, scores: Val) -> Val:
    """The derivative of `shaped`, from its result."""
    if scoring.softcap is None:
        return scores.like(1)
    fraction = scores / scoring.softcap
    slopes: Val = 1 - fraction * fraction
    return slopes


def peak_of_sink(sink: Val) -> Any:
    """A sink is a key without a value, so a row starts from this peak and a mass of 1. Infinity would give NaN."""
    return smaller(float(np.finfo(np.float32 if sink.kind == F32 else np.float64).max), sink)


def shift_for(peak: Val) -> Any:
    """What to subtract from scores before `exp`."""
    return select(peak > -math.inf, peak, 0)


def finish(peak: Val, mass: Val) -> tuple[Val, Val]:
    """What to multiply a row's sum by, and its logsumexp. A row that saw nothing gives zeros."""
    mass = select(mass.equals(0), 1, mass)
    return 1 / mass, select(abs(peak) < math.inf, peak, 0) + FUNCTIONS["log"](mass)
