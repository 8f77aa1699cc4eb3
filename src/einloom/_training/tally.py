"""The losses and other figures of several batches, added up on the host."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from einloom._distributed.replicas import Replicas
from einloom._training.objective import Loss


@dataclass
class Tally:
    sums: dict[str, float] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, losses: Iterable[Loss]) -> Tally:
        tally = cls()
        for loss in losses:
            sums = {name: float(x.item()) for name, x in {"loss": loss.total, **loss.sums}.items()}
            tally.add(cls(sums, {name: float(x.item()) for name, x in loss.peaks.items()}))
        return tally

    def add(self, other: Tally) -> None:
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
        for name, value in other.peaks.items():
            self.peaks[name] = float(np.maximum(self.peaks.get(name, value), value))  # which keeps a NaN

    def of_all(self, replicas: Replicas) -> Tally:
        whole = Tally()
        for own in replicas.exchange("adds up losses", self):
            whole.add(own)
        return whole

    def figures(self, divisor: float) -> dict[str, float]:
        return {name: total / divisor for name, total in self.sums.items()} | self.peaks
