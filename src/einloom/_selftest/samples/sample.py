"""A sample call of a function, with the shapes of its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import einloom as el
from einloom import Tensor


class Sample(NamedTuple):
    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    low: float = -2
    high: float = 2

    def draw(self, seed: int = 0, dtype: str = "float64") -> tuple[Tensor, ...]:
        """Evenly spaced values in a random order, so that no two tie and none lies on a kink."""
        rng, sizes = np.random.default_rng(seed), [math.prod(shape) for shape in self.shapes]
        steps = (rng.permutation(sum(sizes)) + rng.uniform(0.27, 0.33)) / sum(sizes)
        parts = np.split(self.low + (self.high - self.low) * steps, np.cumsum(sizes)[:-1])
        return tuple(el.tensor(part.reshape(shape).astype(dtype)) for part, shape in zip(parts, self.shapes))


def on(function: Callable[..., Any], *shapes: tuple[int, ...], **domain: float) -> Sample:
    return Sample(function, shapes, **domain)


def wide(x: Tensor) -> Tensor:
    return x if x.dtype == "float64" else x.astype("float32")
