"""Keeping only what passes between a model's blocks, and computing the rest again in the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import einloom as el
from einloom import Tensor


def recomputed_by_block(function: Callable[[Mapping[str, Tensor]], Tensor], params: Mapping[str, Tensor]) -> Tensor:
    """`function(params)`."""
    result: Tensor = el.checkpoint(function)(params)
    return result
