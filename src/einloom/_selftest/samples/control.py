"""The samples of control functions."""

from __future__ import annotations

from typing import Any

import einloom as el
from einloom import Tensor
from einloom._selftest.samples.sample import on


def _both_ways(x: Tensor, w: Tensor) -> Any:
    """Whatever is drawn, each branch is taken once."""

    def either(predicate: Tensor) -> Any:
        return el.cond(predicate, lambda x: el.tanh(x @ w), lambda x: x * w[0], x)

    return either(x[0, 0] > 0) + 2 * either(x[0, 0] <= 0)


CONTROL_SAMPLES = {"cond": on(_both_ways, (2, 3), (3, 3))}
