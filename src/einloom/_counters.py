"""What the library has done since it was imported."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(slots=True)
class Stats:
    traces: int = 0
    kernels_compiled: int = 0  # by a code generator, not read from the disk cache
    native_calls: int = 0


counters = Stats()


def stats() -> Stats:
    """A snapshot of the counters."""
    return replace(counters)
