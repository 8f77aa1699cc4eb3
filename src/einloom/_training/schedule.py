"""The learning rate of each step."""

from __future__ import annotations

import math
from typing import Any

import einloom as el
from einloom import Tensor
from einloom._training.settings import RunSettings
from einloom.optim._optimizers import Schedule


def rate_schedule(settings: RunSettings, steps: int) -> Schedule:
    """From the steps taken to the next one's rate. It reaches zero only before the first step and after the last."""
    warmup = max(math.ceil(settings.warmup * steps if settings.warmup < 1 else settings.warmup), 1)
    end = max(steps, warmup) + 1
    if settings.schedule == "cosine":
        cosine = el.optim.warmup_cosine(settings.lr, warmup, end)
        return lambda taken: cosine(taken + 1)

    def straight(taken: Any) -> Tensor:
        number = el.tensor(taken + 1, dtype="float64")
        afterwards = (end - number) / float(end - warmup) if settings.schedule == "linear" else 1.0
        return (settings.lr * el.minimum(number / float(warmup), afterwards)).astype("float32")

    return straight
