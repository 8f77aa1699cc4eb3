"""How the product of a query and a key becomes a score, before any mask."""

from __future__ import annotations

from typing import NamedTuple

from einloom._ir.value import Value
from einloom._ops import elementwise as ew


class ScoreFunction(NamedTuple):
    """Primitives and kernels carry this whole, and each back end writes `shaped` and `slope` in one place."""

    scale: float
    softcap: float | None = None

    @property
    def only_scales(self) -> bool:
        return self.softcap is None

    def shaped(self, scaled: Value) -> Value:
        """The scores, from products that have been scaled."""
        if self.softcap is None:
            return scaled
        return ew.multiply(ew.tanh(ew.divide(scaled, self.softcap)), self.softcap)

    def slope(self, scores: Value) -> Value:
        """The derivative of `shaped`, from its result."""
        if self.softcap is None:
            return ew.lift(1, scores.type)
        fraction = ew.divide(scores, self.softcap)
        return ew.subtract(1, ew.multiply(fraction, fraction))
