"""A device that replays its work does so only for shapes that it has seen, so steps are padded to a few of them."""

from __future__ import annotations

from einloom._integers import round_up

FEWEST_COLUMNS = 64  # of a page table; more columns cost nothing but blocks that find no keys
_SMALL, _STEPS_IN_A_DOUBLING = 8, 8


def bucket_of(count: int) -> int:
    """1, 2, 4, 8, 16, 24 and so on to 128, then 144, 160 and so on, so that padding adds less than an eighth."""
    power = 1 << (count - 1).bit_length()
    if count <= _SMALL:
        return power
    return round_up(count, max(_SMALL, power // 2 // _STEPS_IN_A_DOUBLING))
