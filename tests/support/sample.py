"""A sample call of a function, with the shapes of its arguments."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import einloom as el


class Sample(NamedTuple):
    function: Callable
    shapes: tuple
    low: float = -2
    high: float = 2

    def draw(self, seed=0, dtype="float64"):
        """Evenly spaced values in a random order, so that no two tie and none lies on a kink."""
        rng, sizes = np.random.default_rng(seed), [int(np.prod(shape)) for shape in self.shapes]
        steps = (rng.permutation(sum(sizes)) + rng.uniform(0.27, 0.33)) / sum(sizes)
        parts = np.split(self.low + (self.high - self.low) * steps, np.cumsum(sizes)[:-1])
        return tuple(el.tensor(part.reshape(shape).astype(dtype)) for part, shape in zip(parts, self.shapes))


def on(function, *shapes, **domain):
    return Sample(function, shapes, **domain)


def wide(x):
    return x if x.dtype == "float64" else x.astype("float32")
