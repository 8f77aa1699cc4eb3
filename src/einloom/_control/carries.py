"""What a loop's carries pass on from one iteration to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence


def settled(flags: Sequence[bool], carries: int, propagate: Callable[[list[bool]], Sequence[bool]]) -> list[bool]:
    """Extend a property of operands to every carry that has it in some iteration.

    The carries come first. `propagate` says which of the body's outputs have it, and is last called with the result.
    """
    found = list(flags)
    while True:
        grown = [before or after for before, after in zip(found[:carries], propagate(found))]
        if grown == found[:carries]:
            return found
        found[:carries] = grown
